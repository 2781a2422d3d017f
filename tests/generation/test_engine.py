"""In fp32 the engine writes what transformers' `generate` does, however its requests are scheduled."""

import pytest
import tiny
import torch
from generating import engine_of, prompts, stock_answer
from torch.utils._python_dispatch import TorchDispatchMode

from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.errors import GuardError
from fa2_recipes.generation.decoding_step import DecodingStep
from fa2_recipes.generation.engine import Engine
from fa2_recipes.generation.requests import Request, Sampling
from fa2_recipes.models import families

pytest.importorskip("triton")

FAMILIES = sorted(families.by_model_type().keys() - {"qwen2_5_vl_text", "qwen3_vl_text"} | {"gemma4_moe"})
QUICK = ("llama", "gemma4_text", "qwen3_5_text", "qwen3_next", "gpt_oss", "gemma2")
SETTINGS = {
    "dora": dict(use_dora=True),
    "embeddings": dict(lora_modules_to_save=["embed_tokens", "lm_head"]),
    "lora": dict(method="lora"),
    "full": dict(method="full"),
}
LIMIT = 10
# With a GPU these run there, through the kernels and the recorded graphs.
pytestmark = [pytest.mark.gpu] if torch.cuda.is_available() else []


def written(engine, asked, sampling=None, **options):
    requests = [Request(prompt, LIMIT, (7, at), **options) for at, prompt in enumerate(asked)]
    engine.generate(requests, sampling or Sampling())
    return requests


def crowded(engine, asked, sampling):
    """In the reverse order, several steps at a time, and in a cache that holds little more than one request."""
    requests, most_waiting = [Request(prompt, LIMIT, (7, at)) for at, prompt in enumerate(asked)], 0
    with engine.session(sampling, [Request([0] * 20, 8)] * 3) as session:
        session.steps, session.capacity = 3, 8
        for one in reversed(requests):
            session.add(one)
        while session.advance():
            most_waiting = max(most_waiting, len(session.waiting))
    assert most_waiting > 2 and session.slots.free == len(session.slots.users)
    return requests


@pytest.mark.parametrize("family", [pytest.param(f, marks=() if f in QUICK else pytest.mark.slow) for f in FAMILIES])
def test_greedy_answers_are_those_of_generate(model_of, family):
    engine, asked = engine_of(model_of(family)), prompts()
    whole = [stock_answer(engine, prompt, LIMIT) for prompt in asked]
    sampling = Sampling(stops=(whole[0][5], whole[3][2]))
    wanted = [
        one[: min([at + 1 for at, token in enumerate(one) if token in sampling.stops] + [LIMIT])] for one in whole
    ]

    together = written(engine, asked, sampling)

    assert engine.obstacle is None
    assert [one.drawn for one in together] == wanted
    assert [one.drawn for one in crowded(engine, asked, sampling)] == wanted
    assert [one.stopped for one in together] == [one[-1] in sampling.stops for one in wanted]
    with torch.no_grad():
        scored = engine.forward.log_probs([Row([TokenSequence.of(p, a)]) for p, a in zip(asked, wanted, strict=True)])
    for one, (log_probs,) in zip(together, scored, strict=True):
        assert one.log_probs == pytest.approx(log_probs.tolist(), abs=2e-4)


@pytest.mark.parametrize("setting", ["qlora", *SETTINGS])
@pytest.mark.parametrize("family", ["qwen2", pytest.param("qwen3_5_moe_text", marks=pytest.mark.slow), "qwen3_moe"])
def test_each_setting_with_and_without_the_adapter_and_with_no_dense_copies(model_of, family, setting):
    engine, asked = engine_of(model_of(family, tie_word_embeddings=False), **SETTINGS.get(setting, {})), prompts()[:3]
    sides = [True] if setting == "full" else [True, False]
    wanted = [stock_answer(engine, prompt, LIMIT, adapted=side) for prompt in asked for side in sides]
    assert setting == "full" or wanted[::2] != wanted[1::2]

    for keeps_dense in (True, False):
        requests = [Request(prompt, LIMIT, adapted=side) for prompt in asked for side in sides]
        if not keeps_dense:
            engine.forward.fused.cache(0)
        engine.generate(requests, Sampling())
        assert engine.obstacle is None and [one.drawn for one in requests] == wanted


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
def test_a_paused_request_goes_on_with_its_cache(model_of, family):
    engine, (first, _, other, more, *_) = engine_of(model_of(family)), prompts()
    stop = stock_answer(engine, first, 4)[-1]
    paused, beside = Request(first, LIMIT, pauses=True), Request(other, 2 * LIMIT)
    with engine.session(Sampling(stops=(stop,)), [Request(first + more, 3 * LIMIT)] * 2) as session:
        session.steps = 3
        session.add(paused)
        session.add(beside)
        while paused not in session.idle:
            session.advance()
        slots, before = session.idle[paused].slots.tolist(), list(paused.ids)
        session.advance()
        session.resume(paused, more, LIMIT)
        while session.advance():
            pass
        assert session.idle[paused].slots[: len(slots)].tolist() == slots
        session.end(paused)
        assert session.slots.free == len(session.slots.users)

    assert paused.ids == before + more + stock_answer(engine, before + more, LIMIT, [stop])
    assert beside.drawn == stock_answer(engine, other, 2 * LIMIT, [stop])


def test_a_group_reads_and_stores_its_prompt_once(model_of):
    engine, prompt, read = engine_of(model_of("llama")), prompts()[0], []
    written(engine, [prompt])
    embeddings = engine.forward.base.get_input_embeddings()
    group = [Request(prompt, 2, (at,)) for at in range(8)]
    with (
        engine.session(Sampling(temperature=1.0), group) as session,
        embeddings.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].size(1))),
    ):
        session.steps = 1
        for one in group:
            session.add(one)
        session.advance()
        assert len(session.slots.users) - session.slots.free == len(prompt) - 1 + 8
    assert read[0] == len(prompt) - 1 and set(read[1:]) == {8}


def test_an_answer_depends_on_its_seed_and_not_on_its_batch_or_its_path(model_of):
    asked, sampling = prompts(), Sampling(temperature=0.9, top_k=40, repetition_penalty=1.3)
    engine, plain = (engine_of(model_of("llama"), settings=dict(fast=fast), method="full") for fast in (True, False))
    found = written(engine, asked, sampling)

    assert found[0].drawn != found[1].drawn
    for other in (crowded(engine, asked, sampling), written(plain, asked, sampling)):
        assert [one.drawn for one in other] == [one.drawn for one in found]
        assert other[2].log_probs == pytest.approx(found[2].log_probs, abs=1e-4)
    assert engine.obstacle is None and plain.obstacle == "--fast is false"


def test_the_repetition_penalty_is_that_of_generate(model_of):
    engine, asked = engine_of(model_of("qwen2")), prompts()
    wanted = [stock_answer(engine, prompt, LIMIT, repetition_penalty=1.5) for prompt in asked]

    assert wanted != [stock_answer(engine, prompt, LIMIT) for prompt in asked]
    assert [one.drawn for one in written(engine, asked, Sampling(repetition_penalty=1.5))] == wanted


@pytest.mark.parametrize("family", ["gpt2", "lfm2"])
def test_other_models_take_the_fallback_and_say_why(model_of, family, capsys):
    engine, asked = engine_of(model_of(family), method="lora"), prompts()
    requests = [Request(prompt, 4 + at % 2, adapted=at < 3) for at, prompt in enumerate(asked)]
    wanted = [stock_answer(engine, one.ids, one.left, adapted=one.adapted) for one in requests]
    engine.generate(requests, Sampling())

    assert [one.drawn for one in requests] == wanted
    assert "by transformers' generate" in capsys.readouterr().err and engine.obstacle


def test_a_prompt_past_a_rotary_threshold_changes_no_other_answer(model_of):
    rope = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 24, long_factor=[9.0] * 24)
    folder = tiny.save_model(
        model_of("llama") + "-long", "phi3", rope_parameters=rope, original_max_position_embeddings=20
    )
    engine, asked = engine_of(folder), [*prompts()[2:], prompts()[0][:15]]

    assert [one.drawn for one in written(engine, asked)] == [stock_answer(engine, one, LIMIT) for one in asked]
    assert engine.obstacle is None and len(asked[0]) > 20 > len(asked[1]) + LIMIT


def test_new_weights_are_used_and_old_keys_are_not(model_of):
    engine, asked = engine_of(model_of("llama"), use_dora=True), prompts()
    before = [one.drawn for one in written(engine, asked)]
    for name, weight in engine.forward.model.named_parameters():
        weight.data.mul_(3) if "lora_B" in name else None

    assert before != [one.drawn for one in written(engine, asked)] == [stock_answer(engine, p, LIMIT) for p in asked]


def test_a_wrong_decoding_step_fails_the_self_check(model_of, monkeypatch):
    attend = DecodingStep.attend
    monkeypatch.setattr(DecodingStep, "attend", lambda *args: -attend(*args))
    engine, asked = engine_of(model_of("llama")), prompts()[:1]

    assert written(engine, asked)[0].drawn == stock_answer(engine, asked[0], LIMIT)
    assert "failed its self-check" in engine.obstacle


def test_logits_that_are_not_finite_give_no_answer(model_of):
    engine = engine_of(model_of("llama"))
    written(engine, prompts())
    engine.forward.base.model.norm.weight.data[0] = torch.nan
    with pytest.raises(GuardError, match="not finite"):
        written(engine, prompts())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_reads_a_value_on_the_host_in_a_step(model_of, family, monkeypatch):
    """Such a read could not be recorded. The kernels' references do read some, so they are not watched."""
    engine, seen = engine_of(model_of(family)), []
    written(engine, prompts()[:1])

    class Watching(TorchDispatchMode):
        is_on = True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend([func.__name__, func.__name__.split(".")[0]] * self.is_on)
            return func(*args, **kwargs or {})

    def unwatched(method):
        def call(*args):
            Watching.is_on = False
            result, Watching.is_on = method(*args), True
            return result

        return call

    def step(*args, own=engine.runner.step):
        with Watching():
            own(*args)

    for name in ("attend", "scan"):
        monkeypatch.setattr(DecodingStep, name, unwatched(getattr(DecodingStep, name)))
    monkeypatch.setattr(engine.runner, "step", step)
    written(engine, prompts(), Sampling(temperature=1.0, top_k=5, top_p=0.9, min_p=0.1, repetition_penalty=1.1))
    assert "mm" in seen and not {"_local_scalar_dense", "nonzero", "masked_select"} & set(seen)
    # A tensor made from a Python value is copied from the host, unless it only fills a slice.
    assert seen.count("lift_fresh.default") == seen.count("fill_.Tensor")


@pytest.mark.gpu
def test_a_step_with_every_filter_is_replayed_and_draws_the_same(model_of):
    engine = engine_of(model_of("llama"))
    sampling = Sampling(temperature=1.0, top_k=5, top_p=0.9, min_p=0.1, repetition_penalty=1.1)
    replayed, launched = (written(one, prompts(), sampling) for one in (engine, Engine(engine.forward, replays=False)))
    assert engine.runner.replayed and [one.drawn for one in replayed] == [one.drawn for one in launched]
