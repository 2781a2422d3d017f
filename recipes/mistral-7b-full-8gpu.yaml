# torchrun --nproc_per_node 8 -m fa2_recipes.sft --config recipes/mistral-7b-full-8gpu.yaml
# batch_size counts the rows of all eight GPUs, so the same file gives the same updates on four or sixteen.
model: mistralai/Mistral-7B-v0.1
data: HuggingFaceH4/ultrachat_200k
dataset_split: train_sft
output_dir: runs/mistral-7b-full
method: full
strategy: fsdp
max_length: 2048
batch_size: 128
trainer_args:
  warmup_steps: 0.1
