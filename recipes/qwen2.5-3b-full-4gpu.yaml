# torchrun --nproc_per_node 4 -m fa2_recipes.sft --config recipes/qwen2.5-3b-full-4gpu.yaml
# Every weight trains in fp32. With its gradient and Adam's state that is 16 bytes each, which FSDP2 shares out.
model: Qwen/Qwen2.5-3B-Instruct
data: openai/gsm8k
dataset_config: main
output_dir: runs/qwen2.5-3b-full
method: full
strategy: fsdp
batch_size: 128
learning_rate: 1e-5
num_train_epochs: 2
