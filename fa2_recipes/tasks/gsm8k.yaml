# python -m fa2_recipes.grpo --config gsm8k.yaml
# Word problems from grade school. `math` compares the boxed answer with the number after #### in the reference.
model: Qwen/Qwen2.5-1.5B-Instruct
data: openai/gsm8k
dataset_config: main
system_prompt: 'Reason step by step, and put the final answer in \boxed{}.'
reward: math
output_dir: runs/gsm8k
batch_size: 128
max_completion_length: 512
