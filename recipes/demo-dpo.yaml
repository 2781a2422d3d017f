# python -m fa2_recipes.dpo --config recipes/demo-dpo.yaml
# Goes on from the SFT demo. The bundled pairs prefer one closing "Arr!" to none, and to two.
adapter: runs/demo-sft
output_dir: runs/demo-dpo
eval_fraction: 0.17
batch_size: 4
learning_rate: 1e-4
