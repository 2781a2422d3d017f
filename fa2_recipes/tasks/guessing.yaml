# python guessing.py
# python -m fa2_recipes.grpo --config guessing.yaml
# Find a number from the hints of a user, who is played by the environment. It needs no tools in the chat template.
model: Qwen/Qwen2.5-1.5B-Instruct
data: guessing.jsonl
environment: guessing.py:Guessing
output_dir: runs/guessing
max_turns: 6
max_turn_length: 32
max_completion_length: 384
