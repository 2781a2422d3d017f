"""Whole runs of `distill`: its rows, its teachers, resuming, and the commands that open the result."""

import json
import shutil

import jobs
import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fa2_recipes import cli, data, distill, merge, plan, preview, sft, sweep
from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.batching.steps import fetch
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import open_run
from fa2_recipes.generation.answering import Answer
from fa2_recipes.models import weights
from fa2_recipes.objectives.answer_mix import AnswerMix

TEACHER = dict(hidden_size=192, num_attention_heads=3, initializer_range=0.1, vocab_size=336)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Every second row has an answer."""
    asked = [f"{a} {b}" for a in tiny.WORDS[:5] for b in tiny.WORDS[5:9]]
    rows = [{"prompt": text, "answer": "red cat" * (at % 2)} for at, text in enumerate(asked)]
    return write(tmp_path_factory.mktemp("rows") / "mixed.jsonl", rows)


@pytest.fixture(scope="module")
def usual(model_of, mixed):
    flags = dict(model=model_of("llama"), teacher=model_of("llama", **TEACHER), data=mixed, method="lora")
    return flags | dict(precision="fp32", batch_size=4, max_steps=4, learning_rate=3e-3, eval_fraction=0.25)


@pytest.fixture(scope="module")
def settings(usual):
    return usual | dict(
        lmbda=0.5, max_completion_length=4, save_steps=2, eval_steps=4, max_new_tokens=4, metric="contains"
    )


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    return tiny.run(distill, **settings, output_dir=tmp_path_factory.mktemp("runs") / "student")


@pytest.fixture(scope="module")
def tuned(usual, rows_of, tmp_path_factory):
    """A QLoRA run on the student's base."""
    flags = dict(model=usual["model"], data=rows_of("sft"), precision="fp32", max_steps=3, learning_rate=1e-2)
    return tiny.run(sft, **flags, batch_size=4, eval_fraction=0, output_dir=tmp_path_factory.mktemp("runs") / "tuned")


def test_a_run_comes_closer_to_its_teacher_under_the_audit(finished, usual):
    before, after = finished.series("eval_loss")
    assert after < before and len(finished.series("eval_contains")) == 2
    assert max(finished.series("sampling/sampling_logp_difference/max")) < 1e-4
    assert max(finished.series("own_answers/mean_length")) <= 4 and "sampler against trainer" in finished.audit
    card = (finished.folder / "README.md").read_text()
    assert "Distillation" in card and usual["teacher"].rpartition("/")[2] in card and usual["teacher"] not in card
    assert "Same likeliest token as the teacher" in (finished.folder / "report.html").read_text()


def test_a_resumed_run_is_exact_and_takes_a_teacher_that_has_moved(finished, settings, tmp_path):
    jobs.rewound(finished.folder, tmp_path / "run", 2)
    moved = shutil.copytree(settings["teacher"], tmp_path / "moved")
    resumed = tiny.run(distill, **settings | dict(teacher=moved), output_dir=tmp_path / "run")
    assert tiny.distance(resumed.weights, finished.weights) == 0


@pytest.mark.parametrize("change", ["weights", "bits"])
def test_a_run_does_not_go_on_with_another_teacher(finished, settings, tmp_path, change):
    jobs.rewound(finished.folder, tmp_path / "run", 2)
    teacher = shutil.copytree(settings["teacher"], tmp_path / "teacher")
    if change == "weights":
        content = (teacher / "model.safetensors").read_bytes()
        (teacher / "model.safetensors").write_bytes(content[:-4] + bytes(4))
    flags = settings | dict(teacher=teacher, teacher_load_in_4bit=change == "bits", output_dir=tmp_path / "run")
    with pytest.raises(InputError, match="teacher's weights" if change == "weights" else "4bit was False"):
        tiny.run(distill, **flags)


def test_eval_gives_the_runs_own_divergence_and_says_when_the_teacher_is_gone(finished, tmp_path, capsys):
    models = open_run(finished.folder).evaluate()["models"]
    found = [models[name]["divergence"]["value"] for name in ("base", "tuned")]
    assert found == pytest.approx(finished.series("eval_loss"), rel=1e-4)
    record, copy = finished.record, shutil.copytree(finished.folder, tmp_path / "copy")
    record["teacher"]["place"] = record["config"]["teacher"] = str(tmp_path / "gone")
    (copy / "run.json").write_text(json.dumps(record))
    models = open_run(copy).evaluate(metric="contains", max_new_tokens=2)["models"]
    assert "divergence" not in models["tuned"] and "contains" in models["tuned"]
    assert "which is gone" in " ".join(capsys.readouterr().err.split())


def test_the_student_merges_without_its_teacher(finished, usual, tmp_path):
    merge.main(cli.parse(merge.Config, tiny.argv(run=finished.folder, output_dir=tmp_path / "merged")))
    merged, base = (AutoModelForCausalLM.from_pretrained(one) for one in (tmp_path / "merged", usual["model"]))
    assert 0 < tiny.distance(merged.state_dict(), base.state_dict()) < 0.2


def test_two_adapters_share_one_base(usual, tuned, rows_of, tmp_path, monkeypatch):
    loads, quantized = [], weights.four_bit.nf4
    monkeypatch.setattr(
        weights.four_bit, "nf4", lambda *args, **options: loads.append(1) or quantized(*args, **options)
    )
    flags = usual | dict(teacher=tuned.folder, data=rows_of("sft"), method="qlora", output_dir=tmp_path / "run")
    trainer = tiny.trainer_of(distill, **flags)
    places = [
        {one.data_ptr() for one in model.parameters() if not one.requires_grad}
        for model in (trainer.model, trainer.teacher.model)
    ]
    assert len(loads) == 1 and places[0] == places[1]
    shared = tiny.step_of(trainer)
    monkeypatch.setattr(type(trainer.teacher), "_shares_base", lambda *_: False)
    apart = tiny.trainer_of(distill, **flags)
    assert len(loads) == 3 and apart.forward.footprint.weights > 1.3 * trainer.forward.footprint.weights
    tiny.assert_same_step(shared, tiny.step_of(apart))


@pytest.mark.slow
def test_eval_loads_a_shared_base_once(usual, tuned, rows_of, tmp_path, monkeypatch):
    flags = usual | dict(teacher=tuned.folder, data=rows_of("sft"), method="qlora", max_steps=1)
    run, loads, quantized = tiny.run(distill, **flags, output_dir=tmp_path / "run"), [], weights.four_bit.nf4
    monkeypatch.setattr(weights.four_bit, "nf4", lambda *args, **more: loads.append(1) or quantized(*args, **more))
    models = open_run(run.folder).evaluate()["models"]
    found = [models[name]["divergence"]["value"] for name in ("base", "tuned")]
    assert len(loads) == 1 and found == pytest.approx(run.series("eval_loss"), rel=1e-3)


def test_a_run_cannot_overwrite_its_teacher(usual, tuned):
    with pytest.raises(InputError, match="which starting afresh would remove"):
        tiny.run(distill, **usual | dict(teacher=tuned.folder, output_dir=tuned.folder, overwrite=True))


def test_rows_with_and_without_answers_in_every_layout(usual, tmp_path):
    user, said = ({"role": role, "content": "red"} for role in ("user", "assistant"))
    rows = [
        {"prompt": "red"},
        {"question": "red", "answer": " "},
        {"question": "red", "ground_truth": "7"},
        {"messages": [user]},
        {"messages": [user, said, user]},
        {"prompt": "red", "completion": "red"},
        {"messages": [user, said, user, said]},
        {"text": "red cat"},
    ]
    config = cli.parse(
        distill.Config, tiny.argv(**usual | dict(data=write(tmp_path / "rows.jsonl", rows), eval_fraction=0))
    )
    prepared = data.prepare(config, "distill")
    found = fetch(prepared.train, range(len(rows)))
    assert [bool(row.sequences[0].mask.any()) for row in found] == [False] * 5 + [True] * 3
    assert [one.reference["content"] for one in prepared.questions(prepared.train)] == [
        "",
        "",
        "7",
        "",
        "",
        "red",
        "red",
    ]
    one, two = (data.prompt_ids(prepared.tokenizer, chat) for chat in ([user], [user, said, user]))
    asked = [[prompt.ids.tolist() for prompt in AnswerMix(found, share, 0, 1).prompts] for share in (0, 1)]
    assert asked == [[one] * 4 + [two], [one] * 4 + [two, one, two]]


def test_lmbda_is_the_share_of_steps_that_the_student_answers():
    rows = [Row([TokenSequence.of([5, 6], [7])], values={"has_prompt": True})] * 3
    counts = [len(AnswerMix(rows, 0.25, 0, step).prompts) for step in range(1, 401)]
    assert set(counts) == {0, 3} and 70 < counts.count(3) < 130


def test_an_answer_ends_at_a_token_that_the_teacher_lacks():
    mix = AnswerMix([Row([TokenSequence.of([5, 6])])], 0, 0, 1)
    (row,) = mix.answered([Answer("", [7, 330, 8], False, None, [-1.0, -2.0, -3.0])], width=328)
    assert row.sequences[0].answer.tolist() == [7, 0] and np.isnan(row.sequences[0].values["sampled"][-1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(teacher=None), "No teacher is named"),
        (dict(beta=1.5), "--beta is 1.5"),
        (dict(lmbda=-1), "--lmbda is -1"),
        (dict(strategy="zero3"), "ZeRO-3"),
        (dict(lmbda=1, train_on="all"), "--train_on all"),
        (dict(lmbda=0.5, data=[{"prompt": "red"}]), "no row has an answer"),
        (dict(lmbda=0.5, data=[{"text": "red"}]), "raw text"),
        (dict(top_p=0.9, data=[{"prompt": "red", "answer": "cat"}]), "--top_p is for the student's own answers"),
        (dict(teacher_revision="main"), "--teacher_revision is for a model on the Hub"),
        (dict(teacher={}), "nothing to learn"),
        (dict(teacher=dict(max_position_embeddings=64)), "the teacher has 64 positions"),
        (dict(special_tokens="<tool>"), "another tokenizer.*'<tool>' is token 320 for the student, and no token"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(usual, model_of, tmp_path, monkeypatch, changes, message):
    monkeypatch.delattr(weights, "read")
    flags = usual | changes | dict(output_dir=tmp_path / "run", eval_fraction=0)
    if isinstance(flags["data"], list):
        flags["data"] = write(tmp_path / "rows.jsonl", flags["data"])
    if isinstance(flags["teacher"], dict):
        flags["teacher"] = model_of("llama", **flags["teacher"])
    with pytest.raises(InputError, match=message):
        tiny.run(distill, **flags)


def test_the_same_tokens_in_another_order_are_refused_with_the_way_out(usual, tmp_path):
    teacher = shutil.copytree(usual["teacher"], tmp_path / "teacher")
    content = json.loads((teacher / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="another tokenizer") as refusal:
        tiny.run(distill, **usual | dict(teacher=teacher, output_dir=tmp_path / "run"))
    assert "generate" in refusal.value.fix and "sft" in refusal.value.fix


@pytest.mark.slow
def test_a_teacher_gets_the_prompts_that_it_was_trained_with(usual, rows_of, tmp_path):
    flags = dict(model=usual["teacher"], data=rows_of("sft"), precision="fp32", method="lora", max_steps=1)
    teacher = tiny.run(sft, **flags, batch_size=2, eval_fraction=0, system_prompt="a dog", output_dir=tmp_path / "big")
    flags = usual | dict(teacher=teacher.folder, output_dir=tmp_path / "run")
    with pytest.raises(InputError, match=r"the teacher is used to .*a dog") as refusal:
        tiny.run(distill, **flags)
    assert f"--chat_template {teacher.folder}" in refusal.value.fix
    trainer = tiny.trainer_of(distill, **flags, chat_template=teacher.folder)
    assert "a dog" in trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"])


def test_a_model_with_other_control_tokens_in_its_prompts_is_refused(usual, tmp_path):
    teacher = shutil.copytree(usual["teacher"], tmp_path / "teacher")
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    tokenizer.chat_template = tiny.CHATML.replace("<|im_start|>", "<|endoftext|>")
    tokenizer.save_pretrained(teacher)
    with pytest.raises(InputError, match="the teacher is used to"):
        tiny.run(distill, **usual | dict(teacher=teacher, output_dir=tmp_path / "run"))


def test_plan_counts_the_teacher_and_preview_shows_the_sample(usual, model_of, tmp_path, capsys):
    flags = usual | dict(teacher=model_of("llama", **TEACHER), output_dir=tmp_path / "run")
    sizes = [tiny.trainer_of(distill, **flags, teacher_load_in_4bit=bits) for bits in (False, True)]
    held = [
        sum(one.nbytes for model in (each.model, each.teacher.model) for one in model.parameters()) for each in sizes
    ]
    assert [one.forward.footprint.weights for one in sizes] == pytest.approx(held, rel=0.02) and held[1] < 0.75 * held[
        0
    ]
    plan.main(cli.parse(plan.Config, tiny.argv(**flags, task="distill", max_memory="1GiB")))
    assert "with the teacher's" in capsys.readouterr().out
    preview.main(cli.parse(preview.Config, tiny.argv(model=usual["model"], task="distill")))
    shown = capsys.readouterr().out
    assert shown.count("the model's own answers") == 2 and "[[The capital of Japan is Tokyo." in shown


@pytest.mark.slow
def test_two_processes_give_the_weights_of_one(finished, settings, tmp_path):
    flags = [settings | dict(strategy=name, output_dir=tmp_path / name) for name in ("ddp", "fsdp")]
    jobs.launch(tmp_path, [{"recipe": distill.__name__, "flags": one} for one in flags], 2)
    for run in (tiny.Finished(one["output_dir"]) for one in flags):
        assert run.series("loss") == pytest.approx(finished.series("loss"), rel=1e-4)
        assert tiny.distance(run.weights, finished.weights) < 1e-3


@pytest.mark.slow
def test_a_sweeps_trial_is_the_run_alone(finished, settings, tmp_path):
    flags = settings | dict(learning_rate=None, metric=None, max_new_tokens=None, output_dir=tmp_path)
    sweep.main(["distill", *tiny.argv(**flags), "--try", "learning_rate=1e-4,3e-3"])
    assert tiny.distance(tiny.Finished(tmp_path / "learning_rate=3e-3").weights, finished.weights) == 0
    assert "divergence" in (tmp_path / "report.html").read_text()


@pytest.mark.gpu
def test_a_run_samples_and_learns_on_a_gpu(settings, tmp_path):
    run = tiny.run(distill, **settings | dict(precision="bf16", method="qlora"), output_dir=tmp_path / "run")
    before, after = run.series("eval_loss")
    assert after < before and max(run.series("sampling/sampling_logp_difference/max")) < 0.1
    assert torch.cuda.max_memory_allocated() and run.record["results"]["execution"]["teacher_path"] == "fused"
