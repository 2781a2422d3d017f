# python -m fa2_recipes.sft --config recipes/qwen2.5-3b-sft.yaml
# Worked arithmetic, with QLoRA on one GPU. Add --data FILE and drop dataset_config to use your own rows.
model: Qwen/Qwen2.5-3B-Instruct
data: openai/gsm8k
dataset_config: main
output_dir: runs/qwen2.5-3b-sft
batch_size: 64
num_train_epochs: 2
