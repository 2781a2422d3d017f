# python shop.py
# python -m fa2_recipes.grpo --config shop.yaml
# Answer questions about a SQLite database by querying it. The model's chat template must have tools.
model: Qwen/Qwen2.5-1.5B-Instruct
data: shop.jsonl
tools: shop.py:query
reward: number
output_dir: runs/shop
max_turns: 4
max_completion_length: 768
num_train_epochs: 2
