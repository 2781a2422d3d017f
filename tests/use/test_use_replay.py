"""A replayed decoding step gives the stock step's answers, and a model that it does not suit keeps the stock one."""

import multimodal
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from fa2_recipes import hardware
from fa2_recipes.inference import replay
from fa2_recipes.inference.generation import generate, predicting

WHERE = ["here", pytest.param("gpu", marks=pytest.mark.gpu)]
STEPS = 20
UNEVEN, EVEN = [[7, 30, 41], [9, 8, 100, 55, 23, 12, 64]], [[7, 30, 41], [9, 8, 100]]


@pytest.fixture
def replays(monkeypatch):
    """Counts the steps that are replayed. On a CPU, a replay is the same computation again."""
    record, count = replay._recorded, []

    def again(compute):
        result = compute()
        return lambda: result.copy_(compute()), result

    def counting(compute):
        run, result = (record if torch.cuda.is_available() else again)(compute)
        return lambda: count.append(run()), result

    monkeypatch.setattr(replay, "_recorded", counting)
    return count


def both_ways(monkeypatch, folder, prompts, model_class=AutoModelForCausalLM):
    """Checks the answers and each step's logits."""
    model, found = model_class.from_pretrained(folder, use_kernels=False).to(hardware.device()), []
    monkeypatch.setattr(replay, "suits", lambda _: True)
    for replayed in (False, True):
        logits = []
        hook = model.register_forward_hook(lambda *call, logits=logits: logits.append(call[2].logits[:, -1].clone()))
        with predicting(model, torch.float32), hook:
            found.append((generate(model, tiny.tokenizer(), prompts, STEPS, replayed=replayed), logits))
    (wanted, stock), (answers, ours) = found
    assert answers == wanted and len(stock) > STEPS // 2
    assert tiny.distance(torch.cat(ours), torch.cat(stock)) < 1e-4


@pytest.mark.parametrize("_where", WHERE)
@pytest.mark.parametrize(
    ("family", "changes", "prompts"),
    [
        ("llama", {}, UNEVEN),
        ("llama", {}, EVEN),
        ("llama", {}, UNEVEN * 3),
        ("qwen3", {}, UNEVEN[:1]),
        ("mistral", {"sliding_window": 64}, UNEVEN),
        ("gemma3_text", {"sliding_window": 64}, UNEVEN),
    ],
)
def test_the_steps_after_the_first_are_replayed(model_of, monkeypatch, replays, family, changes, prompts, _where):
    both_ways(monkeypatch, model_of(family, **changes), prompts)
    assert len(replays) > STEPS // 2


@pytest.mark.parametrize("_where", WHERE)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 16}),
        ("gpt_oss", {"sliding_window": 64}),
        ("gemma4_text", {"sliding_window": 64}),
        ("qwen3_5_text", {}),
        ("mamba", {}),
    ],
)
def test_windows_sinks_shared_keys_and_states_keep_the_stock_step(
    model_of, monkeypatch, replays, family, changes, _where
):
    both_ways(monkeypatch, model_of(family, **changes), UNEVEN)
    assert not replays


@pytest.mark.parametrize("_where", WHERE)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt2", "phi3"])
def test_models_that_may_read_values_on_the_host(model_of, monkeypatch, replays, family, _where):
    both_ways(monkeypatch, model_of(family), UNEVEN)


@pytest.mark.slow
@pytest.mark.parametrize("family", multimodal.FAMILIES)
def test_multimodal_wrappers(tmp_path, monkeypatch, replays, family):
    both_ways(monkeypatch, multimodal.save_model(tmp_path, family), UNEVEN * 2, AutoModelForImageTextToText)


def test_a_step_whose_logits_differ_is_not_taken(model_of, monkeypatch, replays, capsys):
    replay._say_once.cache_clear()
    attend = replay._attend
    monkeypatch.setattr(replay, "_attend", lambda *args, **options: attend(*args, **options | {"scaling": 5.0}))
    both_ways(monkeypatch, model_of("llama"), UNEVEN)
    assert len(replays) == 1 and "gives other logits" in capsys.readouterr().err


@pytest.mark.parametrize("_where", WHERE)
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_a_step_in_bf16_may_round_differently(model_of, monkeypatch, replays, weights, _where):
    attend = replay._attend
    monkeypatch.setattr(replay, "_attend", lambda *args, **options: (attend(*args, **options)[0] * 1.01, None))
    monkeypatch.setattr(replay, "suits", lambda _: True)
    model = AutoModelForCausalLM.from_pretrained(model_of("llama"), dtype=weights, use_kernels=False)
    with predicting(model.to(hardware.device()), torch.bfloat16):
        generate(model, tiny.tokenizer(), UNEVEN, STEPS, replayed=True)
    assert len(replays) > STEPS // 2
