# python -m fa2_recipes.sft --config recipes/gpt-oss-20b-sft.yaml
# The published experts are in MXFP4. Each layer's are dequantized as they load, and QLoRA then holds them in NF4.
model: openai/gpt-oss-20b
data: HuggingFaceH4/ultrachat_200k
dataset_split: train_sft
output_dir: runs/gpt-oss-20b-sft
max_length: 2048
batch_size: 64
