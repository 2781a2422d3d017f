"""The forward pass without a trainer, and the typed rows that it reads."""

import dataclasses

import numpy as np
import pytest
import tiny
import torch

from fa2_recipes import cli, kto, models, precision, sft
from fa2_recipes.batching.packing import Packed, packed_length
from fa2_recipes.batching.sequences import Media, Row, TokenSequence
from fa2_recipes.batching.splitting import split
from fa2_recipes.batching.steps import fetch
from fa2_recipes.config.objective import SCORE
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.route import ForwardSettings
from fa2_recipes.system import hardware

PROMPT = list(range(10, 30))
ROWS = [
    Row([TokenSequence.of(PROMPT, [4, 5, 6]), TokenSequence.of(PROMPT, [7])]),
    Row([TokenSequence.of(PROMPT[:9], [8, 9]), TokenSequence.of(PROMPT[:9], [3, 3, 3, 2])]),
]


def loaded(folder, reward=False, **flags):
    model = models.load(cli.parse(sft.Config, tiny.argv(model=folder, **flags)), torch.float32, reward=reward)
    precision.set_compute_dtype(model, torch.float32)
    tiny.wake(model)
    return model.eval()


def stock(model, sequence):
    """The log-probabilities and the hidden states of one sequence alone."""
    ids = torch.from_numpy(sequence.ids).to(hardware.device())
    outputs = model(input_ids=ids[None], output_hidden_states=True)
    log_probs = outputs.logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    return log_probs[sequence.scored], outputs.hidden_states[-1][0, sequence.scored]


@pytest.mark.parametrize(
    ("family", "flags", "path"),
    [
        ("gemma2", {}, "fused"),
        ("qwen2", dict(use_dora=True, lora_modules_to_save=["norm"]), "fused"),
        ("llama", dict(lora_modules_to_save=["lm_head"]), "fused"),
        ("starcoder2", {}, "packed"),
        ("lfm2", {}, "padded"),
    ],
)
def test_each_path_gives_the_stock_values_and_gradients_with_and_without_the_adapter(model_of, family, flags, path):
    model, sequences = loaded(model_of(family), **flags), [one for row in ROWS for one in row.sequences]
    wanted = [torch.cat(parts) for parts in zip(*(stock(model, one) for one in sequences), strict=True)]
    wanted[0].sum().backward()
    gradients = tiny.gradients_of(model)
    model.zero_grad()
    forward = Forward(model, torch.float32)

    def joined(found):
        return torch.cat([values for some in found for values in some])

    found = joined(forward.log_probs(ROWS))
    found.sum().backward()
    assert forward.route.path == path
    assert tiny.distance(found, wanted[0]) < 1e-5 and tiny.distance(tiny.gradients_of(model), gradients) < 2e-4
    with torch.no_grad():
        with forward.without_adapter():
            base = joined(forward.log_probs(ROWS))
        assert tiny.distance(joined(forward.hidden_states(ROWS)), wanted[1]) < 1e-5
        with model.disable_adapter():
            assert tiny.distance(base, torch.cat([stock(model, one)[0] for one in sequences])) < 1e-5
    assert tiny.distance(base, found) > 1e-3


@pytest.mark.parametrize("fast", [True, False])
@torch.no_grad()
def test_a_score_head_gives_one_score_for_each_sequence(model_of, fast):
    model = loaded(model_of("llama"), reward=True)
    found = Forward(model, torch.float32, ForwardSettings(head=SCORE, fast=fast)).log_probs(ROWS)
    for row, scores in zip(ROWS, found, strict=True):
        wanted = [model(torch.from_numpy(one.ids)[None].to(hardware.device())).logits.item() for one in row.sequences]
        assert [score.item() for score in scores] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("other", "shared"), [(Media(8, 2, "cat"), 19), (Media(8, 2, "dog"), 8), (Media(6, 2, "cat"), 6), (None, 8)]
)
def test_equal_tokens_with_different_media_share_nothing_from_there_on(other, shared):
    text = TokenSequence.of(PROMPT, [4, 5])
    first, second = (
        dataclasses.replace(text, media=(Media(4, 2, "logo"), *filter(None, [one])))
        for one in (Media(8, 2, "cat"), other)
    )
    rows = [Row([first]), Row([second])]
    places = Packed(rows, torch.device("cpu")).places

    assert np.flatnonzero(places[0] == places[1]).tolist() == list(range(shared))
    assert packed_length(rows) == 2 * 21 - shared and (rows[0].key == rows[1].key) == (shared == 19)


def test_rows_past_a_rotary_threshold_share_no_micro_batch_with_shorter_ones():
    rows = [Row([TokenSequence.of([at] * length, [1])]) for at, length in enumerate((5, 30, 20, 21))]
    (batches,) = split(rows, 1000, packed=True, threshold=20)
    assert [[row.length - 1 for row in batch.rows] for batch in batches] == [[5, 20], [30, 21]]


def test_a_rows_weight_multiplies_its_term(flags_for):
    trainer = tiny.trainer_of(sft, **flags_for(sft))
    tiny.wake(trainer.model)
    rows = fetch(trainer.train_dataset, range(3))

    def step(*weights):
        trainer.model.zero_grad()
        weighted = [dataclasses.replace(row, weight=weight) for row, weight in zip(rows, weights, strict=True)]
        return float(trainer.training_step(trainer.model, {"rows": weighted})), tiny.gradients_of(trainer.model)

    whole, first, last = step(1, 1, 1), step(1, 0, 0), step(0, 0, 1)
    wanted = {name: grad + 2 * first[1][name] - last[1][name] for name, grad in whole[1].items()}
    tiny.assert_same_step(step(3, 1, 0), (whole[0] + 2 * first[0] - last[0], wanted))


@pytest.mark.parametrize("at", [0, 5])
def test_a_kto_step_of_one_row_takes_its_mismatched_answer_from_another(flags_for, at):
    trainer = tiny.trainer_of(kto, **flags_for(kto))
    rows = fetch(trainer.train_dataset, range(6))
    (own,), (mismatched,) = (row.sequences for (row,) in trainer.compared([rows[at]]))

    assert mismatched.prompt.tolist() == own.prompt.tolist()
    assert mismatched.answer.tolist() == rows[0 if at else 1].sequences[0].answer.tolist() != own.answer.tolist()
