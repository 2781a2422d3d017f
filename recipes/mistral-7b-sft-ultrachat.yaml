# python -m fa2_recipes.sft --config recipes/mistral-7b-sft-ultrachat.yaml
# Turns a base model into a chat model. It has no template, so it gets a plain one, which is saved with the adapter.
model: mistralai/Mistral-7B-v0.1
data: HuggingFaceH4/ultrachat_200k
dataset_split: train_sft
output_dir: runs/mistral-7b-sft
max_length: 2048
batch_size: 64
