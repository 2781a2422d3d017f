# python -m fa2_recipes.dpo --config recipes/qwen2.5-14b-dpo-hh-rlhf.yaml
# A 14B model on one 24 GiB card. Each transcript is split into its turns, and the shared ones are computed once.
model: Qwen/Qwen2.5-14B-Instruct
data: Anthropic/hh-rlhf
# A few of the pairs differ before their last turn.
skip_bad_rows: true
output_dir: runs/qwen2.5-14b-dpo
max_length: 2048
batch_size: 32
learning_rate: 5e-6
