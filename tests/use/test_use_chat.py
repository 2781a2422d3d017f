import io
import json
import shutil

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from fa2_recipes import chat, merge, sft
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation.conversation import Conversation
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import TUNED, Variants

HOSTILE = "\x1b[2J[bold]x[/bold]\x07"


@pytest.fixture(scope="module")
def taught(run_of, tmp_path_factory):
    """A run that has learnt one answer by heart."""
    path = tmp_path_factory.mktemp("taught") / "rows.jsonl"
    path.write_text(f"{json.dumps({'prompt': 'the cat', 'completion': HOSTILE})}\n" * 6)
    return run_of("sft", data=path, method="full", max_steps=30, eval_fraction=0)


def greedy(folder, messages, count=8):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False), tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    ids = model.generate(prompt, max_new_tokens=count, do_sample=False, repetition_penalty=1.0)
    return tokenizer.decode(ids[0, prompt.size(1) :]).removesuffix("<|im_end|>")


def test_a_chat_gives_the_merged_models_greedy_answers_turn_after_turn(run_of, command, tmp_path, monkeypatch):
    command(merge, run=run_of("sft"), output_dir=tmp_path / "merged")
    system, first = {"role": "system", "content": "the bird"}, {"role": "user", "content": "the cat"}
    one = greedy(tmp_path / "merged", [system, first])
    history = [system, first, {"role": "assistant", "content": one}, {"role": "user", "content": "a dog"}]
    two = greedy(tmp_path / "merged", history)
    assert two != greedy(tmp_path / "merged", [system, history[-1]])

    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\n\na dog\n/new\nthe cat\n"))
    said = command(chat, run=run_of("sft"), system="the bird", max_new_tokens=8)
    assert said.out == console.plain(f"{one}\n{two}\n{one}\n")


def test_an_answer_stops_at_the_end_of_its_turn_and_cannot_steer_the_terminal(taught, command):
    said = command(chat, run=taught, prompt="the cat")
    assert said.out == "\\x1b[2J[bold]x[/bold]\\x07\n"
    assert "cut off" not in said.err


def test_compare_shows_the_base_model(taught, command, model_of):
    said = command(chat, run=taught, prompt="the cat", compare=True, max_new_tokens=8)
    base = greedy(model_of("llama"), [{"role": "user", "content": "the cat"}])
    assert said.out.startswith(f"base: {console.plain(base)}\ntuned: \\x1b[2J")
    assert "cut off" in said.err


def test_greedy_ignores_the_models_own_sampling_and_a_temperature_samples(run_of, command, tmp_path):
    run = shutil.copytree(run_of("sft", method="full"), tmp_path / "run")
    flags = dict(run=run, prompt="the cat", max_new_tokens=12)
    before = command(chat, **flags).out
    GenerationConfig(do_sample=True, temperature=5.0, repetition_penalty=9.0, no_repeat_ngram_size=1).save_pretrained(
        run
    )
    assert command(chat, **flags).out == before
    assert len({before, *(command(chat, **flags, temperature=5).out for _ in range(2))}) == 3


def test_old_turns_make_room_and_a_prompt_that_cannot_fit_is_refused(run_of, capsys):
    side = Conversation(Variants(SavedModel(OpenFlags(run=run_of("sft"))), torch.float32), TUNED, None)
    for word in ("cat", "dog", "red"):
        side.reply(f"{word} " * 200, 4, 0)
    assert [turn["content"][:3] for turn in side.turns[::2]] == ["dog", "red"]
    assert "oldest 2 messages are dropped" in capsys.readouterr().err
    with pytest.raises(InputError, match="512 positions"):
        side.reply("cat " * 600, 4, 0)


def test_a_reward_model_cannot_chat(run_of, command):
    with pytest.raises(InputError, match="reward model"):
        command(chat, run=run_of("reward"), prompt="the cat")


def test_running_out_of_memory_names_a_fix(run_of, command, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    run = run_of("sft")
    monkeypatch.setattr(torch.nn.Embedding, "forward", exhausted)
    with pytest.raises(InputError, match=r"(?s)ran out of the GPU's memory.*CUDA_VISIBLE_DEVICES"):
        command(chat, run=run, prompt="the cat")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_chat_and_eval_use_the_runs_template_variables(
    train, rows_of, command, evaluated, tmp_path, monkeypatch, method
):
    (tmp_path / "own.jinja").write_text("{{ animal | default('cat') }}" + tiny.CHATML)
    flags = dict(chat_template=tmp_path / "own.jinja", chat_template_kwargs="animal=dog", save_steps=1, max_steps=1)
    run, asked = train(sft, method=method, **flags).folder, []

    def noting(variants, names, prompts, *args, generate=Variants.generate, **options):
        asked.extend([variants.tokenizer.decode(prompts[0].ids)] * ("stream" in options))
        return generate(variants, names, prompts, *args, **options)

    monkeypatch.setattr(Variants, "generate", noting)
    for folder in (run, run / "checkpoint-1"):
        command(chat, run=folder, prompt="the bird", max_new_tokens=1)
        for rows in (None, rows_of("sft", 2)):
            asked.append(evaluated(folder, data=rows, answers=1, max_new_tokens=1)["answers"][0]["prompt"])
    assert [prompt[:4] for prompt in asked] == ["dog<"] * 6
    command(chat, run=run, prompt="the bird", max_new_tokens=1, chat_template_kwargs="animal=cow")
    assert asked[-1].startswith("cow<")
