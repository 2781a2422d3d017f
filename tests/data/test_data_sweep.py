"""Under every chat template that TRL ships, each part of each answer is trained in its place, or a note says not."""

import re

import pytest
from data_helpers import TEMPLATES, assistant, stock_tokenizer, user

from fa2_recipes.data.rows import BadRow, Chat, Dropped, Findings, Pair
from fa2_recipes.data.tokens.encode import BREAK
from fa2_recipes.data.tokens.render import Rendering
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError

# These read only lists of parts with images, so a text chat is refused.
FOR_IMAGES = re.compile(r"(idefics\d|llava_next|smolvlm)(_training)?")
# One of each way to write reasoning, calls and ends. `make test-slow` takes all the others.
QUICK = (
    "deepseek_r1_distill deepseekv3_v5 gemma4 gemma4_v10 glm4moe glm4_7 gptoss inkling laguna_v3 lfm2_2_5 llama3_1 "
    "mistral_medium_3_5 muse_spark nemotron_3_nano olmo3_think qwen2_5 qwen3 qwen3_5_nothink qwen3_6 smollm2"
)
NAMES = [
    pytest.param(path.stem, marks=[pytest.mark.slow] * (path.stem not in QUICK.split()))
    for path in sorted(TEMPLATES.glob("*.jinja"))
    if not FOR_IMAGES.fullmatch(path.stem)
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}}]
SPELLINGS = [
    "<think>{}</think>{}",
    "<think>\n{}\n</think>\n\n{}",
    "{}\n</think>\n\n{}",
    "[THINK]{}[/THINK]{}",
    "<|channel>thought\n{}\n<channel|>{}",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
]


def calling(words, *cities, **more):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    results = [{"role": "tool", "content": f"RESULT {number}"} for number, _ in enumerate(cities)]
    return [assistant(words, tool_calls=calls, **more), *results]


# The parts that must be trained are numbered in their order. What must not be is in capitals.
CHATS = {
    "plain": [user("ASKED"), assistant("text1"), user("ASKED"), assistant("text2")],
    "reasoning": [user("ASKED"), assistant("text2", reasoning_content="thought1")],
    "earlier reasoning": [
        *(user("ASKED"), assistant("text2", reasoning_content="thought1")),
        *(user("ASKED"), assistant("text4", reasoning_content="thought3")),
    ],
    "masked": [user("ASKED"), assistant("WRONG", weight=0), user("ASKED"), assistant("text1")],
    "last call": [user("ASKED"), calling("", "city1")[0]],
    "call": [user("ASKED"), *calling("", "city1"), assistant("text2")],
    "words": [user("ASKED"), *calling("words1", "city2"), assistant("text3")],
    "parallel": [user("ASKED"), *calling("", "city1", "city2"), assistant("text3")],
    "agent": [
        *(user("ASKED"), *calling("words2", "city3", reasoning_content="thought1")),
        *calling("", "city5", reasoning_content="thought4"),
        *(assistant("text7", reasoning_content="thought6"), user("ASKED"), assistant("text8")),
    ],
}
NOTES = {
    "thought": "drops reasoning",
    "words": "drops the words",
    "city": "drops tool calls",
    "text": "shows no whole turn",
}


@pytest.fixture(params=NAMES, scope="module")
def template(request):
    return Template(stock_tokenizer(request.param))


def sequences(template, messages, train_on):
    found = Findings()
    rendering = Rendering(template, Chat(messages, TOOLS if "weather" in str(messages) else None), found)
    return rendering.turns() if train_on == "turns" else [rendering.answers()], " ".join(found.notes)


def test_each_part_is_trained_in_its_place_or_reported(template):
    for (name, messages), train_on in ((chat, mode) for chat in CHATS.items() for mode in ("answers", "turns")):
        case = f"{name}, {train_on}"
        try:
            made, notes = sequences(template, messages, train_on)
        except (BadRow, Dropped):
            assert "weather" in str(messages) and not template.calls.rendered, case
            continue
        answers = [piece for pieces in made for piece in pieces[1::2]]
        trained = "".join(answers)
        assert not re.search("ASKED|RESULT|WRONG", trained) and BREAK not in trained, case
        assert all(answer.endswith(tuple(template.ends.tokens)) for answer in answers), case
        for kind, number in re.findall(r"(thought|words|city|text)(\d)", str(messages)):
            assert trained.count(kind + number) == 1 or NOTES[kind] in notes, (case, kind, notes)
            # A note is enough only where the template has no way to write the part.
            can = {"thought": template.reasoning.markers, "city": template.calls.rendered}.get(kind)
            is_writable = template.calls.rendered or "weather" not in str(messages)
            if can and is_writable and (train_on == "turns" or kind == "city" or name == "reasoning"):
                assert kind + number in trained, (case, kind)
        order = re.findall(r"(?:thought|city|text)(\d)", trained)
        assert order == sorted(order), case
        if markers := template.reasoning.markers:
            for text in (
                pieces[-2] + pieces[-1] for pieces in made if "thought" in re.sub(r"thought\n", "", pieces[-1])
            ):
                before = re.split(r"thought\d(?!.*thought\d)", text, flags=re.DOTALL)[0]
                assert markers.opened_by(before), (case, text[-300:])


def test_every_spelling_of_reasoning_gives_the_same_text(template):
    expected = sequences(template, [user("Q"), assistant("Yes.", reasoning_content="It floats.")], "answers")
    if not (markers := template.reasoning.markers):
        assert "drops reasoning" in expected[1]
        return
    assert "It floats." in expected[0][0][1]
    for spelling in [*SPELLINGS, "{}".join([*markers, ""])]:
        assert sequences(template, [user("Q"), assistant(spelling.format("It floats.", "Yes."))], "answers") == expected


def test_turns_follow_their_own_prompts_and_a_difference_is_reported(template):
    messages = CHATS["plain"]
    (first,), _ = sequences(template, messages[:2], "answers")
    (whole,), notes = sequences(template, messages, "answers")
    made, turn_notes = sequences(template, messages, "turns")
    assert (made[0][:2], "".join(made[-1]), turn_notes) == (first, "".join(whole), "")
    assert ("earlier answer otherwise" in notes) == (first[0].rpartition("ASKED")[2] + first[1] not in "".join(whole))


def test_both_sides_of_a_pair_follow_one_prompt(template):
    pair = Pair([user("Q")], assistant("text1", reasoning_content="thought1"), assistant("text2"))
    (prompt, chosen), (other, rejected) = Rendering(template, pair, Findings()).pair()
    assert prompt == other and "text1" in chosen and "text2" in rejected
    if markers := template.reasoning.markers:
        assert "thought1" in chosen and (markers.end.strip() in rejected or not markers.opened_by(prompt))


@pytest.mark.parametrize(
    "name", [path.stem for path in sorted(TEMPLATES.glob("*.jinja")) if FOR_IMAGES.fullmatch(path.stem)]
)
def test_a_template_for_images_is_refused(name):
    with pytest.raises(InputError, match="Even on a plain question"):
        Template(stock_tokenizer(name))
