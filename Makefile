# make sft MODEL=Qwen/Qwen2.5-3B-Instruct DATA=chats.jsonl ARGS="--max_steps 100"
# make chat ARGS="--run runs/demo-dpo"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
COMMANDS := sft dpo kto grpo distill reward sweep new preview plan doctor eval generate chat merge export report

.PHONY: help install demo test test-slow test-torchvision test-gpu lint $(COMMANDS)

help:
	@echo "make install | demo | test | test-slow | test-torchvision | test-gpu | lint"
	@echo "make COMMAND [MODEL=...] [DATA=...] [ARGS=...], where COMMAND is one of: $(COMMANDS)"

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(COMMANDS): $(INSTALLED)
	$(BIN)/python -m fa2_recipes.$@ $(if $(filter sweep,$@),$(or $(RECIPE),sft)) $(if $(MODEL),--model "$(MODEL)") $(if $(DATA),--data "$(DATA)") $(ARGS)

demo: $(INSTALLED)
	$(BIN)/python -m fa2_recipes.sft --config recipes/demo-sft.yaml --overwrite
	$(BIN)/python -m fa2_recipes.dpo --config recipes/demo-dpo.yaml --overwrite
	$(BIN)/python -m fa2_recipes.chat --run runs/demo-sft --compare --max_new_tokens 40 --prompt "What is the capital of France?"
	$(BIN)/python -m fa2_recipes.chat --run runs/demo-dpo --max_new_tokens 40 --prompt "What is the capital of France?"

test: $(INSTALLED)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m "not gpu and not slow"

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m "slow and not gpu"

# With torchvision, transformers takes other image processors, and Mistral's needs it.
test-torchvision: $(INSTALLED)
	python=$$(PYTHON=$(BIN)/python .ci/torchvision-python) && \
	    "$$python" -m pytest -m "not gpu" tests/data/test_data_images.py tests/use/test_use_merge_images.py

test-gpu: $(INSTALLED)
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'PyTorch finds no GPU.')"
	$(BIN)/python -m pytest -n 4 -m gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
