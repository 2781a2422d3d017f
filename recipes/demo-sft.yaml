# python -m fa2_recipes.sft --config recipes/demo-sft.yaml
# With no `data`, the bundled sample is used: short answers in a pirate's voice. A quarter of them end in "Arr!".
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/demo-sft
eval_fraction: 0.09
# Small steps and a high rate, because there are few rows.
batch_size: 4
learning_rate: 1e-3
num_train_epochs: 2
