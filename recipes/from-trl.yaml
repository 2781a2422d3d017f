# python -m fa2_recipes.sft --config recipes/from-trl.yaml
# Written with TRL's keys. With no `dataset_name`, the bundled sample is used.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/from-trl
use_peft: true
load_in_4bit: true
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
gradient_checkpointing: true
logging_steps: 10
weight_decay: 0.01
learning_rate: 1.0e-3
lr_scheduler_type: linear
num_train_epochs: 1
