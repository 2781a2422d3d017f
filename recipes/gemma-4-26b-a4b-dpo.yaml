# python -m fa2_recipes.dpo --config recipes/gemma-4-26b-a4b-dpo.yaml
# QLoRA on attention, the MLPs and the experts. For a dense size, such as E4B, change only the model.
model: google/gemma-4-26B-A4B-it
data: HuggingFaceH4/ultrafeedback_binarized
dataset_split: train_prefs
eval_split: test_prefs
output_dir: runs/gemma-4-26b-a4b-dpo
max_length: 2048
batch_size: 32
learning_rate: 5e-6
