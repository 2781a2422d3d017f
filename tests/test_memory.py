"""What the memory plan counts on, and says, is what a run's micro-batches meet."""

import gc

import pytest
import tiny
import torch
from datasets import Dataset

from fa2_recipes import dpo, plan, reward, sft
from fa2_recipes.batching.splitting import MicroBatch, size, split
from fa2_recipes.batching.steps import Steps
from fa2_recipes.config.objective import Objective
from fa2_recipes.errors import InputError
from fa2_recipes.execution import memory
from fa2_recipes.execution.footprint import Footprint
from fa2_recipes.execution.workload import Workload
from fa2_recipes.fused import attending
from fa2_recipes.fused.sizes import Sizes


def rows_of_length(length, count):
    """Rows that share no beginning."""
    ids = [[first] * length for first in range(count)]
    return Dataset.from_dict({"input_ids": ids, "labels": ids, "length": [length] * count})


def met(dataset, batch_size, capacity, packed, processes=1):
    """The tokens in each micro-batch of the first step."""
    shares = split(next(iter(Steps(dataset, batch_size)))["rows"], capacity, packed, processes)
    return {size(batch.rows, packed) for share in shares for batch in share}


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    ("length", "batch_size", "processes"),
    [(100, 16, 1), (100, 32, 2), (600, 8, 1), (3000, 4, 1), (3000, 1, 1), (600, 2, 4), (100, 64, 8)],
)
def test_the_typical_micro_batch_is_made_of_whole_rows(length, batch_size, processes, packed):
    dataset = rows_of_length(length, 2 * batch_size)
    workload = Workload([dataset], Objective("sft", "sft"), batch_size, processes, packed)
    for capacity in (64, 256, 896, 16384):
        assert met(dataset, batch_size, capacity, packed, processes) == {workload.typical(capacity)}


def test_a_plan_for_long_rows_tells_what_they_recompute():
    sizes = dict(weights=0, state=0, scratch=0, buffers=(), head=0, logits=0)
    footprint = Footprint(10 * (Sizes(kept=1000, boundary=0, working=0),), layer_weights=10**9, **sizes)
    workload = Workload([rows_of_length(20_001, 2)], Objective("sft", "sft"), batch_size=1, processes=1, packed=True)
    # A layer keeps 20 MB of such a row, so three fit.
    chosen = memory.choose(footprint, workload, budget=70 * 10**6)
    assert chosen.describe(workload).endswith("or one longer row, 7 of 10 layers recomputed")
    assert chosen.highest(workload) == 60 * 10**6


@pytest.mark.parametrize("method", ["qlora", "lora"])
def test_too_little_memory_names_no_flag_that_the_run_has(train, method):
    with pytest.raises(InputError, match="does not fit") as caught:
        train(sft, method=method, max_memory="1MiB")
    assert ("--method qlora" in caught.value.fix) == (method != "qlora")


SETTINGS = [
    (sft, "llama", dict(lora_dropout=0.1)),
    (sft, "qwen2", dict(lora_modules_to_save=["embed_tokens", "lm_head"])),
    (sft, "gemma3_text", dict(use_dora=True)),
    (dpo, "gemma4_text", {}),
    (dpo, "olmo3", dict(method="full")),
    (reward, "phi3", dict(method="lora")),
    (sft, "gpt_oss", {}),
    (dpo, "qwen3_moe", {}),
]


@pytest.mark.parametrize(
    ("recipe", "family", "changes"), [*SETTINGS, (sft, "starcoder2", {}), (sft, "qwen2_moe", {}), (sft, "lfm2", {})]
)
def test_plan_shows_the_path_and_the_sizes_of_the_run(
    flags_for, model_of, monkeypatch, capsys, recipe, family, changes
):
    flags = flags_for(recipe, model=model_of(family), max_memory="1GiB", **changes)
    forward = tiny.trainer_of(recipe, **flags).forward
    planned, choose = [], memory.choose
    monkeypatch.setattr(memory, "choose", lambda *needs: planned.append(needs[0]) or choose(*needs))
    capsys.readouterr()
    tiny.run(plan, task=recipe.__name__.rpartition(".")[2], **flags)

    assert planned == [forward.footprint]
    assert str(forward.route) in " ".join(capsys.readouterr().err.split())


def live_bytes():
    storages = (value.untyped_storage() for value in gc.get_objects() if type(value) is torch.Tensor)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(("recipe", "family", "changes"), SETTINGS)
def test_the_blocks_keep_what_they_say(flags_for, model_of, monkeypatch, recipe, family, changes):
    forward = tiny.trainer_of(recipe, **flags_for(recipe, model=model_of(family), precision="bf16", **changes)).forward
    # The sizes are those of a FlashAttention kernel, which keeps less than the attention of a CPU.
    monkeypatch.setattr(attending, "attend_with_logsumexp", tiny.attend_with_logsumexp)
    forward.fused.choose_kernels(lambda *_: attending.Kernels("eager", own_backward=True))
    batch = MicroBatch(forward.workload.worst(2048))
    tokens, kept = batch.packed.input_ids.size(1), []
    for recomputed in (1, 0):
        forward.recompute(recomputed, forward.footprint.layers, offload=False)
        with forward.running(), forward.autocast():
            scores = forward.scores(forward.model, batch)
            gc.collect()
            kept.append(live_bytes())
        del scores
    first = forward.footprint.parts[0]

    assert kept[1] - kept[0] == pytest.approx(tokens * (first.kept - first.boundary), rel=0.03)
