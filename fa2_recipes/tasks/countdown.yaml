# python countdown.py
# python -m fa2_recipes.grpo --config countdown.yaml
# Reach a target with three or four numbers, as in TinyZero. QLoRA on one GPU.
model: Qwen/Qwen2.5-3B-Instruct
data: countdown.jsonl
reward: countdown.py:solved
output_dir: runs/countdown
batch_size: 128
max_completion_length: 1024
max_steps: 400
eval_steps: 50
