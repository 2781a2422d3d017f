"""Batched generation gives each prompt the answer that it would get alone."""

import re

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from fa2_recipes import data, hardware
from fa2_recipes.inference import batches
from fa2_recipes.inference.generation import generate, predicting, progress_bar


@pytest.fixture
def load(model_of):
    def loaded(family="llama"):
        return AutoModelForCausalLM.from_pretrained(model_of(family), use_kernels=False).to(hardware.device())

    return loaded


def prompts_of(*lengths):
    return [data.prompt_ids(tiny.tokenizer(), [{"role": "user", "content": "cat " * count}]) for count in lengths]


def batch_sizes(model, most=None):
    """Records the rows of each batch, and runs out of memory above `most`."""
    sizes = []

    def hook(_, args):
        if args[0].size(1) > 1:
            sizes.append(len(args[0]))
        if most and len(args[0]) > most:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(hook)
    return sizes


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "lfm2", "mamba"])
def test_prompts_of_uneven_length_get_the_same_answers_together_as_alone(load, family):
    model, tokenizer, prompts = load(family), tiny.tokenizer(), prompts_of(1, 9, 4)
    with predicting(model, torch.float32):
        alone = [generate(model, tokenizer, [prompt], 5)[0] for prompt in prompts]
        sizes = batch_sizes(model)
        assert generate(model, tokenizer, prompts, 5) == alone and sizes == [3]


def test_batches_fit_the_free_memory_and_are_halved_when_it_runs_out(load, monkeypatch, capsys):
    model, tokenizer, prompts = load(), tiny.tokenizer(), prompts_of(*[9] * 4, *[1, 2, 3] * 2)
    # Equal prompts would be read only once.
    prompts = [[10 + at, *prompt] for at, prompt in enumerate(prompts)]
    with predicting(model, torch.float32):
        wanted = generate(model, tokenizer, prompts, 3)
        monkeypatch.setattr(batches, "free_memory", lambda: 4 * batches.row_bytes(model, len(prompts[0]), 3))
        sizes = batch_sizes(model, most=4)
        assert generate(model, tokenizer, prompts, 3) == wanted
    assert sizes[0] == 4 and sizes[1] > 4 and max(sizes[2:]) <= 4
    assert f"ran out with {sizes[1]} answers" in capsys.readouterr().err


def test_a_prompt_near_the_last_position_does_not_cut_the_other_answers(load):
    model = load()
    with predicting(model, torch.float32):
        answers = generate(model, tiny.tokenizer(), [[5] * 510, [5] * 9, [5] * 512], 6)
    assert [(len(answer.ids), answer.ended) for answer in answers] == [(2, False), (6, False), (0, False)]


def test_a_terminal_gets_a_bar(load, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("tuned", 2) as show:
        generate(load(), tiny.tokenizer(), prompts_of(1, 2), 3, progress=show)
    assert re.search("tuned: 2 answers.*100%", capsys.readouterr().err)


@pytest.mark.gpu
@pytest.mark.parametrize("estimate_holds", [True, False])
def test_a_gpu_with_little_memory_still_answers_every_prompt(load, monkeypatch, capsys, estimate_holds):
    model, tokenizer = load(), tiny.tokenizer()
    prompts = [[5 + at % 7] * 400 for at in range(1000)]
    with predicting(model, torch.float32):
        wanted = generate(model, tokenizer, prompts[:7], 4)
        torch.cuda.empty_cache()
        hardware.limit_memory(torch.cuda.memory_reserved() + 2**29)
        if not estimate_holds:
            monkeypatch.setattr(batches, "free_memory", lambda: 2**40)
        try:
            found = generate(model, tokenizer, prompts, 4)
        finally:
            hardware.limit_memory(None)
    assert found == [wanted[at % 7] for at in range(1000)]
    assert ("ran out" in capsys.readouterr().err) != estimate_holds


@pytest.mark.parametrize(("weights", "copies"), [(torch.float32, 2), (torch.bfloat16, 0)])
def test_the_memory_count_has_the_cache_and_the_copies_of_autocast(load, weights, copies):
    model = load().to(weights).requires_grad_(weights == torch.float32)
    with predicting(model, torch.bfloat16):
        layers = model(input_ids=torch.ones(1, 1, dtype=torch.long, device=model.device), use_cache=True).cache.layers
        counted = batches.row_bytes(model, 0, 1) - batches.row_bytes(model, 0, 0)
        assert counted == (len(layers) + 2) * 2 * layers[0].keys.nbytes
        assert batches.copy_bytes(model) == copies * model.num_parameters()
