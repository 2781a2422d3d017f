# python -m fa2_recipes.dpo --config recipes/llama-3-8b-dpo.yaml
# The model is gated: accept its terms, then run `hf auth login`. To go on from your own SFT run, add --adapter DIR.
model: meta-llama/Meta-Llama-3-8B-Instruct
data: HuggingFaceH4/ultrafeedback_binarized
dataset_split: train_prefs
eval_split: test_prefs
output_dir: runs/llama-3-8b-dpo
max_length: 2048
batch_size: 32
learning_rate: 5e-6
beta: 0.05
