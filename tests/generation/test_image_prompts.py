"""For prompts with images the engine writes what plain transformers' `generate` does, however they are scheduled."""

import functools
from dataclasses import replace

import image_rows
import pytest
import tiny_vision
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GenerationConfig

from fa2_recipes.batching.image_tokens import placeholders
from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.route import ForwardSettings
from fa2_recipes.generation.decoding_step import DecodingStep
from fa2_recipes.generation.engine import Engine
from fa2_recipes.generation.requests import Request, Sampling

pytest.importorskip("triton")

LIMIT = 5


def cases(names, quick=()):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: tiny_vision.save_model(tmp_path_factory.mktemp(family), family))


def engine_of(folder, dtype=torch.float32, **settings):
    return Engine(Forward(image_rows.load(folder, dtype).eval(), dtype, ForwardSettings(**settings)))


def prompts(folder):
    """One image twice, the same text with another image of that size, two images of unequal sizes, and no image."""
    images = [(40, 24, 0)], [(40, 24, 0)], [(40, 24, 1)], [(16, 48, 2), (33, 20, 3)], []
    return [image_rows.example(folder, some, answer=()) for some in images]


def requests_of(asked, **options):
    return [Request.of(one.sequence, LIMIT, (at,), **options) for at, one in enumerate(asked)]


@torch.no_grad()
def stock_answer(twin, example):
    """The greedy tokens, and their log-probabilities."""
    barred = [token for token in placeholders(twin.config) if token < tiny_vision.VOCABULARY]
    twin.base_model.model.generation_config = GenerationConfig()
    flags = dict(max_new_tokens=LIMIT, pad_token_id=0, suppress_tokens=barred)
    config = GenerationConfig(**flags, output_scores=True, return_dict_in_generate=True)
    written = twin.generate(**example.stock, generation_config=config)
    return written.sequences[0, -LIMIT:].tolist(), torch.cat(written.scores).log_softmax(1).amax(1).tolist()


def assert_written(requests, wanted):
    for one, (tokens, log_probs) in zip(requests, wanted, strict=True):
        assert one.drawn[-LIMIT:] == tokens
        assert one.log_probs[-LIMIT:] == pytest.approx(log_probs, abs=2e-5)


def run(session):
    while session.advance():
        pass


@pytest.mark.parametrize("family", cases(tiny_vision.FAMILIES, quick=("qwen3_vl", "gemma3")))
def test_greedy_answers_are_those_of_generate(folder_of, family):
    engine, asked = engine_of(folder_of(family)), prompts(folder_of(family))
    twin = image_rows.stock_twin(folder_of(family), engine.forward.model)
    wanted = [stock_answer(twin, one) for one in asked[1:]]
    wanted.insert(0, wanted[0])
    assert wanted[1][1] != pytest.approx(wanted[2][1], abs=1e-3), "the image must matter"

    engine.generate(together := requests_of(asked), Sampling())
    assert engine.obstacle is None
    assert_written(together, wanted)

    # In passes that are shorter than an image, and with several steps in a round.
    with engine.session(Sampling(), chunked := requests_of(asked)) as session:
        session.steps, session.capacity = 3, 9
        for one in reversed(chunked):
            session.add(one)
        run(session)
    assert_written(chunked, wanted)


@pytest.mark.parametrize("family", cases([*tiny_vision.FAMILIES, tiny_vision.OTHER], quick=[tiny_vision.OTHER]))
def test_the_fallback_gets_the_images_too(folder_of, family):
    engine = engine_of(folder_of(family), fast=family == tiny_vision.OTHER)
    asked, twin = prompts(folder_of(family))[1:], image_rows.stock_twin(folder_of(family), engine.forward.model)
    # A family without a description has the engine for text, until the first image comes.
    engine.generate(requests_of(asked[-1:]), Sampling())
    assert (engine.obstacle is None) == (family == tiny_vision.OTHER)

    engine.generate(requests := requests_of(asked), Sampling())

    assert engine.obstacle
    assert_written(requests, [stock_answer(twin, one) for one in asked])


def with_more(example, tokens):
    """The prompt of `example`, and then these tokens of text."""
    stock, ids = dict(example.stock), [*example.sequence.ids, *tokens]
    for name in stock.keys() & image_rows.OF_TEXT:
        more = tokens if name == "input_ids" else [int(name == "attention_mask")] * len(tokens)
        stock[name] = torch.cat([stock[name], torch.tensor([more])], dim=1)
    return image_rows.Example(TokenSequence.of(ids, media=example.sequence.media), stock)


@pytest.mark.parametrize("family", cases(["qwen2_5_vl", "qwen3_5", "gemma4"], quick=["qwen2_5_vl"]))
def test_a_request_goes_on_after_a_pause_and_after_it_lost_its_cache(folder_of, family):
    engine, (_, _, other, example, _) = engine_of(folder_of(family)), prompts(folder_of(family))
    twin, more = image_rows.stock_twin(folder_of(family), engine.forward.model), [20, 21, 22]
    for is_displaced in (False, True):
        (paused,) = requests_of([example], pauses=True)
        with engine.session(Sampling(), [Request.of(example.sequence, 2 * LIMIT)]) as session:
            session.add(paused)
            run(session)
            if is_displaced:
                session.add(Request.of(other.sequence, len(example.sequence.ids) - len(other.sequence.ids)))
                run(session)
            assert (paused in session.idle) != is_displaced
            wanted = stock_answer(twin, with_more(example, paused.drawn + more))
            session.resume(paused, more, LIMIT)
            run(session)
        assert_written([paused], [wanted])


def test_a_prompt_that_ends_with_its_image_is_answered_and_scored_for_two_answers(folder_of):
    engine, whole = engine_of(folder_of("llava")), prompts(folder_of("llava"))[0]
    twin, media = image_rows.stock_twin(folder_of("llava"), engine.forward.model), whole.sequence.media
    cut = {name: whole.stock[name][:, : media[0].stop] for name in whole.stock.keys() & image_rows.OF_TEXT}
    example = image_rows.Example(TokenSequence.of(cut["input_ids"][0], media=media), whole.stock | cut)

    engine.generate(requests := requests_of([example, whole]), Sampling())

    assert_written(requests, [stock_answer(twin, one) for one in (example, whole)])
    pair = [TokenSequence.of(example.sequence.ids, answer, media) for answer in ([20, 21], [22, 23])]
    for found, one in zip(engine.forward.log_probs([Row(pair)])[0], pair, strict=True):
        answered = replace(with_more(example, one.answer.tolist()), sequence=one)
        torch.testing.assert_close(found.cpu(), image_rows.stock_log_probs(twin, answered))


def test_a_group_computes_its_prompt_and_its_image_once(folder_of):
    engine, (example, _, other, *_), read = engine_of(folder_of("gemma3")), prompts(folder_of("gemma3")), []
    engine.generate(requests_of([other]), Sampling())
    embeddings = engine.forward.base.get_input_embeddings()

    with embeddings.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].size(1))):
        engine.generate(requests_of([example] * 8), Sampling(temperature=1.0))

    assert read[0] == len(example.sequence.ids) - 1 and set(read[1:]) == {8}
    assert example.sequence.media[0].content.reads == 1


@pytest.mark.parametrize("fast", [True, False])
def test_a_model_that_favours_the_image_and_video_tokens_never_writes_them(folder_of, fast):
    engine, asked = engine_of(folder_of("qwen2_5_vl"), fast=fast), prompts(folder_of("qwen2_5_vl"))[-2:]
    engine.generate(requests_of(asked[-1:]), Sampling())
    config, head = engine.forward.base.config, engine.forward.base.get_output_embeddings()
    favoured = torch.tensor([config.image_token_id, config.video_token_id], device=head.weight.device)
    head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, favoured, 50))

    for sampling in (Sampling(), Sampling(temperature=1.0), Sampling(temperature=1.0, top_k=2)):
        engine.generate(requests := requests_of(asked), sampling)
        assert all(len(one.drawn) == LIMIT and not {*one.drawn} & {*favoured.tolist()} for one in requests)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_step_with_three_axes_reads_no_value_on_the_host(folder_of, family, monkeypatch):
    """Such a read could not be recorded. Attention's reference does read some, so it is left out."""
    engine, asked, seen = engine_of(folder_of(family)), prompts(folder_of(family)), []
    engine.generate(requests_of(asked[:1]), Sampling())

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__.split(".")[0])
            return func(*args, **kwargs or {})

    def step(*args, own=engine.runner.step):
        with Watching():
            own(*args)

    monkeypatch.setattr(DecodingStep, "attend", lambda _, __, query, *rest: query.contiguous())
    monkeypatch.setattr(engine.runner, "step", step)
    engine.generate(requests_of(asked), Sampling())
    assert "index_fill_" in seen and not {"_local_scalar_dense", "nonzero", "masked_select"} & set(seen)


def mean_gap(engine, asked, requests):
    """Between the log-probabilities of the drawn tokens, and those of a forward pass on them."""
    rows = [
        Row([TokenSequence.of(example.sequence.ids, one.drawn, example.sequence.media)])
        for example, one in zip(asked, requests, strict=True)
    ]
    with torch.no_grad():
        wanted = torch.cat([values for (values,) in engine.forward.log_probs(rows)]).cpu()
    return float((wanted - torch.tensor([value for one in requests for value in one.log_probs])).abs().mean())


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_recorded_steps_in_bf16_follow_the_images(folder_of, family):
    engine, asked = engine_of(folder_of(family), torch.bfloat16), prompts(folder_of(family))
    launching = Engine(engine.forward, replays=False)
    # The second call replays the first one's graph, with other images in each row.
    for some in (asked, asked[::-1]):
        engine.generate(replayed := requests_of(some), Sampling())
        launching.generate(launched := requests_of(some), Sampling())
        assert [one.log_probs[0] for one in replayed] == pytest.approx([one.log_probs[0] for one in launched], abs=0.03)
        assert mean_gap(engine, some, replayed) < 0.02
    assert engine.obstacle is None and engine.runner.replayed > LIMIT
