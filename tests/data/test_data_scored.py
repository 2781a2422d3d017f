"""A reward model's saved tokenizer gives a server the tokens that training scored."""

import pytest
from data_helpers import assistant, stock_tokenizer, system, user
from test_data_sweep import NAMES
from transformers import AutoTokenizer

from fa2_recipes import data
from fa2_recipes.data.tokens import scored, wrapping
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError

CHATS = [
    [user("the end"), assistant("the answer is here.")],
    [system("Hello"), user("what is it?"), assistant("here"), user("and the end?"), assistant("the end")],
]


def trained(tokenizer, chat):
    prompt, answer = data.answer_ids(tokenizer, chat[:-1], chat[-1])
    return prompt + answer[: -1 if answer[-1] == tokenizer.pad_token_id else None]


@pytest.mark.parametrize("name", NAMES)
def test_each_template_ends_at_the_scored_token(name, tmp_path):
    tokenizer = stock_tokenizer(name)
    tokenizer.pad_token = "<eos>"
    source = tokenizer.chat_template
    scored.tokenizer_for_servers(tokenizer).save_pretrained(tmp_path)
    served = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.chat_template == source
    for chat in CHATS:
        try:
            wanted = trained(tokenizer, chat)
        except InputError:  # The template takes no system message.
            continue
        assert served.apply_chat_template(chat, return_dict=False) == wanted, tokenizer.decode(wanted)
    served.chat_template = wrapping.unwrapped(served.chat_template)
    assert trained(served, CHATS[0]) == trained(tokenizer, CHATS[0])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "deepseek_r1_distill"])
def test_so_does_an_answer_with_reasoning(name):
    tokenizer = stock_tokenizer(name)
    tokenizer.pad_token = Template(tokenizer).ends.tokens[0]
    chat = [user("the end"), assistant("<think>\nthe user\n</think>\n\nthe answer")]
    served = scored.tokenizer_for_servers(tokenizer)
    assert served.apply_chat_template(chat, return_dict=False) == trained(tokenizer, chat)
