# python -m fa2_recipes.sft --config recipes/qwen3.5-4b-sft.yaml
# QLoRA on the text model. The vision tower is not loaded, and a merged model gets it back unchanged.
model: Qwen/Qwen3.5-4B
data: HuggingFaceH4/ultrachat_200k
dataset_split: train_sft
output_dir: runs/qwen3.5-4b-sft
max_length: 2048
batch_size: 64
