"""Answers as text, within the model's positions and the memory, and with a young adapter kept."""

import multimodal
import pytest
import tiny
import torch
from generating import engine_of, prompts, stock_answer

from fa2_recipes.batching.sequences import TokenSequence
from fa2_recipes.generation import answering
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.system import hardware


def generate(engine, tokenizer, asked, *args, **options):
    return answering.generate(engine, tokenizer, [TokenSequence.of(ids) for ids in asked], *args, **options)


def test_a_prompt_near_the_last_position_does_not_cut_the_other_answers(model_of):
    for family in ("llama", "gpt2"):
        left = []
        asked = [[5] * 510, [5] * 9, [5] * 512]
        answers = generate(engine_of(model_of(family)), tiny.tokenizer(), asked, 6, progress=left.append)
        assert [(len(answer.ids), answer.ended) for answer in answers] == [(2, False), (6, False), (0, False)]
        assert left == sorted(left, reverse=True) and left[-1] == pytest.approx(0)


def test_the_streamed_text_is_the_answer_and_torchs_seed_repeats_it(model_of):
    engine, pieces, answers = engine_of(model_of("llama")), [], []
    for seed, stream in ((1, pieces.append), (1, None), (2, None)):
        torch.manual_seed(seed)
        answers += generate(
            engine, tiny.tokenizer(), prompts()[:1], 40, Sampling(temperature=1.0, top_k=9), stream=stream
        )

    assert answers[0] == answers[1] != answers[2] and "".join(pieces) == answers[0].text and len(pieces) > 2


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_the_text_model_of_a_multimodal_checkpoint_answers_as_in_generate(tmp_path, family):
    engine = engine_of(multimodal.save_model(tmp_path, family))
    asked = [[token % 200 + 3 for token in prompt] for prompt in prompts()[2:5]]
    answers = generate(engine, tiny.tokenizer(), asked, 5)

    assert engine.obstacle is None
    assert [answer.drawn for answer in answers] == [stock_answer(engine, prompt, 5, [2]) for prompt in asked]


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_running_out_of_memory_is_met_with_smaller_batches(model_of, family):
    engine, tokenizer, asked = (
        engine_of(model_of(family), method="full"),
        tiny.tokenizer(),
        [[at] * 4 for at in range(3, 11)],
    )
    wanted, failures = generate(engine, tokenizer, asked, 3), []

    def fail(_, inputs):
        if len(inputs[0]) > 4 or inputs[0].shape == (1, 8):
            failures.append(inputs[0].shape)
            raise torch.OutOfMemoryError

    engine.forward.base.get_input_embeddings().register_forward_pre_hook(fail)
    assert generate(engine, tokenizer, asked, 3) == wanted and len(failures) == 1


@pytest.mark.gpu
def test_a_gpu_with_little_memory_answers_every_prompt_and_gets_the_cache_back(model_of):
    engine, tokenizer = engine_of(model_of("llama")), tiny.tokenizer()
    asked = [[5 + at % 7] * 400 for at in range(1000)]
    wanted = generate(engine, tokenizer, asked[:7], 4)
    torch.cuda.empty_cache()
    hardware.limit_memory(torch.cuda.memory_reserved() + 2**28)
    try:
        found = generate(engine, tokenizer, asked, 4)
        held, replayed = torch.cuda.memory_allocated(), engine.runner.replayed
        # The next cache lies elsewhere, and the same graphs find it.
        taken = torch.empty(2**24, device="cuda")
        graphs = dict(engine.runner.graphs)
        assert generate(engine, tokenizer, asked[:7], 4) == wanted
    finally:
        hardware.limit_memory(None)
    assert found == [wanted[at % 7] for at in range(1000)]
    assert engine.runner.graphs == graphs and engine.runner.replayed == replayed + 4
    assert torch.cuda.memory_allocated() - taken.nbytes < held + 2**20


@pytest.mark.parametrize("flags", [dict(method="lora"), dict(method="qlora"), dict(use_dora=True)], ids=str)
def test_a_small_adapter_does_not_round_away_in_a_layer_that_no_block_covers(model_of, flags):
    forward = engine_of(model_of("starcoder2"), torch.bfloat16, **flags).forward
    layer = next(module for name, module in forward.model.named_modules() if name.endswith("q_proj"))
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    torch.manual_seed(0)
    x, outputs = torch.randn(4000, 128).to(up.device, torch.bfloat16), []
    with torch.no_grad(), forward.adding_before_rounding():
        for size in (0, 2e-5):
            up.normal_(std=size)
            outputs.append(layer(x).float())
    # The term is far below an output's last bit. So it shows only on average, in the outputs that it tips over.
    term = layer.scaling["default"] * x.float() @ down.detach().T @ up.detach().T
    assert float(((outputs[1] - outputs[0]) * term).sum() / term.square().sum()) == pytest.approx(1, abs=0.12)
