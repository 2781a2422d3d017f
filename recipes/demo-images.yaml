# python -m fa2_recipes.sft --config recipes/demo-images.yaml
# The bundled sample has 40 parcel labels that a program drew. The model learns to answer "Route?" as in "Oslo > Lyon".
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: fa2_recipes/data/samples/parcels
output_dir: runs/demo-images
# One tile of 512 x 512 pixels, where the model's own setting would make 13.
max_pixels: 262144
metric: exact_match
max_new_tokens: 16
eval_fraction: 0.2
# Small steps and a high rate, because there are few rows.
batch_size: 4
learning_rate: 1e-3
num_train_epochs: 2
