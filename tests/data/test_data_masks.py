from functools import cache

import pytest
from data_helpers import END, STYLES, assistant, make_tokenizer, system, trained_spans, user
from hypothesis import given, settings
from hypothesis import strategies as st

from fa2_recipes import data
from fa2_recipes.data.rows import Chat, Dropped, Findings, Pair
from fa2_recipes.data.shapes import SHAPES
from fa2_recipes.data.tokens.encode import encode
from fa2_recipes.data.tokens.template import Setting, Template

MAIN = ["smollm2", "qwen2_5_training", "llama3", "llama3_2", "mistral", "gemma", "gemma3", "qwen3", "phi3"]
TRIMMING = {"llama3", "llama3_2", "gemma", "gemma3"}
CALL = [{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]


@cache
def template(style):
    return Template(make_tokenizer(style))


def tokenize(chosen, example, train_on="answers"):
    """The columns of one row, and the notes on it. `chosen` is a style or a template."""
    chosen = template(chosen) if isinstance(chosen, str) else chosen
    shape, found = SHAPES["dpo" if isinstance(example, Pair) else "sft"](chosen, 4096, train_on), Findings()
    texts = shape.texts(example, found)
    (made,) = shape.tokens(texts, encode(chosen.tokenizer, texts.sequences), found)
    return *(column.tolist() for column in made.columns), found.notes


def spans(style, messages, tools=None):
    ids, labels, _ = tokenize(style, Chat(messages, tools))
    return trained_spans(template(style).tokenizer, ids, labels)


def as_written(style, answer, last):
    """An answer as each template writes it, stated here apart from the code under test."""
    if style == "qwen3" and last:
        answer = "<think>\n\n</think>\n\n" + answer.lstrip("\n")
    answer = answer.strip() if style in TRIMMING else answer
    return " " * (style == "mistral") + answer + STYLES[style][2]


def controls(style):
    return [token for token in (*STYLES[style][:3], *STYLES[style][3]) if token]


def texts(style):
    """Any text, rich in what fools a search: control tokens, their halves, headers and white space."""
    tricky = [*controls(style), "<|im_", "end|>", "\n", "\n\n", " ", "assistant\n", "[/INST]", "the", "</think>", "<"]
    letters = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\u2581"), max_size=5)
    return st.lists(st.sampled_from(tricky) | letters, min_size=1, max_size=5).map("".join).filter(str.strip)


@pytest.mark.parametrize("style", MAIN)
@settings(max_examples=50)
@given(st.data())
def test_the_trained_spans_are_exactly_the_answers(style, drawn):
    text, tokenizer = texts(style), template(style).tokenizer
    # To a model that reasons, a closing tag in an answer ends its reasoning.
    said = text.filter(lambda answer: style != "qwen3" or "</think>" not in answer)
    exchanges = drawn.draw(st.lists(st.tuples(text, said, st.booleans()), max_size=2))
    exchanges.append((drawn.draw(text), drawn.draw(said), True))
    messages = [system(drawn.draw(text))] if style != "gemma" and drawn.draw(st.booleans()) else []
    expected = []
    for number, (question, answer, trained) in enumerate(exchanges, 1):
        messages += [user(question), assistant(answer) if trained else assistant(answer, weight=0)]
        expected += [as_written(style, answer, number == len(exchanges))] * trained
    ids, labels, notes = tokenize(style, Chat(messages))

    assert trained_spans(tokenizer, ids, labels) == expected
    assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
    is_rewritten = style == "qwen3" and len(expected) > 1
    assert ["earlier answer otherwise" in note for note in notes] == [True] * is_rewritten
    # Whatever was typed, the control tokens are those of a chat with harmless text.
    harmless, _, _ = tokenize(style, Chat([turn | {"content": "x"} for turn in messages]))
    added = tokenizer.added_tokens_decoder
    assert [token for token in ids if token in added] == [token for token in harmless if token in added]
    assert ids.count(tokenizer.bos_token_id) <= 1


@pytest.mark.parametrize("style", MAIN)
@settings(max_examples=25)
@given(st.data())
def test_an_answer_follows_the_very_tokens_of_inference(style, drawn):
    question, answer = drawn.draw(texts(style)), drawn.draw(texts(style))
    tokenizer = template(style).tokenizer
    prompt, chosen, _, _ = tokenize(style, Pair([user(question)], assistant(answer), assistant(answer + "no")))
    ids, labels, _ = tokenize(style, Chat([user(question), assistant(answer)]))
    assert prompt == data.prompt_ids(tokenizer, [user(question)])
    assert (ids, labels) == (prompt + chosen, [-100] * len(prompt) + chosen)


@pytest.mark.parametrize("style", [style for style in MAIN if style != "llama3_2"])
def test_ordinary_text_gets_the_ids_that_transformers_gives(style):
    messages = [user("Hello there"), assistant("the answer is here."), user("and the end?"), assistant("the end")]
    tokenizer = template(style).tokenizer
    ids, _, _ = tokenize(style, Chat(messages))
    # Tokenized whole, the blank line that ends Llama's header is split in two, which it never is at inference.
    assert (ids == tokenizer.apply_chat_template(messages)["input_ids"][: len(ids)]) == (style != "llama3")
    stock = tokenizer.apply_chat_template(messages[:3], add_generation_prompt=True)["input_ids"]
    assert data.prompt_ids(tokenizer, messages[:3]) == stock


@pytest.mark.parametrize("style", STYLES)
def test_stop_tokens_are_the_end_of_turn_and_eos(style):
    _, eos, end, _ = STYLES[style]
    expected = list(dict.fromkeys([end, eos])) + ["<|call|>"] * (style == "gptoss")
    tokenizer = template(style).tokenizer
    assert tokenizer.convert_ids_to_tokens(data.stop_token_ids(tokenizer)) == expected


def test_train_on_all_covers_every_token_but_the_first():
    ids, labels, _ = tokenize("llama3", Chat([user("Q"), assistant("A")]), "all")
    assert labels == [-100, *ids[1:]]


@pytest.mark.parametrize("answer", [assistant("A", reasoning_content="R"), assistant("<think>\nR\n</think>\n\nA")])
@pytest.mark.parametrize("style", ["qwen3", "qwen3_8", "deepseek_r1_distill"])
def test_reasoning_is_trained_once_with_real_tags(style, answer):
    tokenizer = template(style).tokenizer
    ids, labels, notes = tokenize(style, Chat([user("Q"), answer]))
    opened_by_prompt = style != "qwen3"
    expected = "<think>\n" * (not opened_by_prompt) + "R\n</think>\n\nA" + STYLES[style][2]
    assert (trained_spans(tokenizer, ids, labels), notes) == ([expected], set())
    assert [ids.count(tag) for tag in tokenizer.convert_tokens_to_ids(["<think>", "</think>"])] == [1, 1]


def test_a_thought_that_the_prompt_opens_is_closed_before_a_plain_answer():
    end = STYLES["deepseek_r1_distill"][2]
    messages = [user("Q"), assistant("<b>One"), user("Q"), assistant("<b>Two")]
    assert spans("deepseek_r1_distill", messages) == ["<b>One" + end, "\n</think>\n\n<b>Two" + end]


def test_a_template_that_rewrites_history_keeps_the_answers_and_is_reported():
    messages = [
        user("Q"),
        assistant("One", reasoning_content="R1"),
        user("Q"),
        assistant("Two", reasoning_content="R2"),
    ]
    assert spans("qwen3", messages) == [f"One{END}", f"<think>\nR2\n</think>\n\nTwo{END}"]
    dropped, rewritten = sorted(tokenize("qwen3", Chat(messages))[2])
    assert "drops reasoning in an earlier answer" in dropped and "--train_on turns" in rewritten


@pytest.mark.parametrize(
    ("style", "end"),
    [("qwen3", END), ("llama3_2", "<|eot_id|>"), ("gptoss", "<|call|>"), ("deepseekv3", STYLES["deepseekv3"][2])],
)
def test_a_tool_call_is_trained_and_its_result_is_not(style, end):
    result = {"role": "tool", "content": "freezing\n"}
    call, answer = spans(style, [user("Q"), assistant("", tool_calls=CALL), result, assistant("Cold")])
    assert '{"city": "Oslo"}' in call and call.endswith(end)
    assert "Cold" in answer and "freezing" not in call + answer


@pytest.mark.parametrize("style", ["qwen2_5_training", "llama3_2"])
def test_an_earlier_answer_after_a_tool_result_is_found(style):
    called = [user("Q"), assistant("", tool_calls=CALL), {"role": "tool", "content": 'a "b" \n'}]
    assert spans(style, [*called, assistant("One"), user("Q"), assistant("Two")])[1] == "One" + STYLES[style][2]


def test_a_tool_call_that_the_template_leaves_out_does_not_teach_silence():
    messages = [user("Q"), assistant("", tool_calls=CALL), {"role": "tool", "content": "R"}, assistant("A")]
    assert spans("smollm2", messages) == [f"A{END}"]
    assert "the chat template drops tool calls" in tokenize("smollm2", Chat(messages))[2]
    with pytest.raises(Dropped, match="cannot write a tool call"):
        spans("smollm2", messages[:2])


def test_unusual_orders_of_turns():
    messages = [assistant("Hi"), user("Q"), assistant("A"), assistant("B", weight=0), assistant("C"), assistant("D")]
    assert spans("smollm2", [*messages, user("Bye")]) == [f"A{END}", f"C{END}", f"D{END}"]


def test_a_template_that_writes_bos_twice_gives_one():
    tokenizer = make_tokenizer("llama3")
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    ids, _, _ = tokenize(Template(tokenizer), Chat([user("Q"), assistant("A")]))
    assert ids.count(tokenizer.bos_token_id) == 1


def test_a_date_in_the_template_is_fixed():
    assert "01 Jan 2025" in template("llama3_2").render([user("Q")], Setting(), prompt=True)
