# python -m fa2_recipes.sft --config recipes/qwen3-30b-a3b-sft.yaml
# QLoRA with the experts in 4 bits. A token uses 8 of them, so each gets an eighth of the rank, as it would by default.
model: Qwen/Qwen3-30B-A3B-Instruct-2507
data: HuggingFaceH4/ultrachat_200k
dataset_split: train_sft
output_dir: runs/qwen3-30b-a3b-sft
max_length: 2048
batch_size: 64
lora_r: 16
lora_expert_r: 2
