"""What cannot work is refused with its cause and its fix, before any weights load."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import httpx
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from fa2_recipes import cli, dpo, reward, sft
from fa2_recipes.errors import InputError
from fa2_recipes.lookup import hub


@pytest.fixture
def refusal(flags_for, monkeypatch, capsys, tmp_path):
    """What the command says as it exits with code 2."""

    def refuse(recipe=sft, **changes):
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))
            cli.run(recipe.main, recipe.Config, tiny.argv(**flags_for(recipe, "refused", **changes)))
        said = capsys.readouterr().err
        assert stop.value.code == 2 and "Traceback" not in said and not (tmp_path / "refused").exists()
        return said

    return refuse


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(lerning_rate=1), ["--lerning_rate is unknown", "Did you mean --learning_rate?"]),
        (dict(per_device_train_batch_size=2), ["Use --batch_size"]),
        (dict(model=None), ["No model is named"]),
        (dict(model="./no/such/folder"), ["./no/such/folder is neither a folder"]),
        (dict(data="./no/such/file.jsonl"), ["no/such/file.jsonl"]),
        (dict(batch_size=0), ["--batch_size is 0"]),
        (dict(learning_rate="nan"), ["--learning_rate is nan"]),
        (dict(fast="maybe"), ["--fast true or --fast false"]),
        (dict(max_memory="24"), ["such as 24GiB"]),
        (dict(report_to="wandbb"), ["--report_to wandbb is unknown or not installed"]),
        (dict(lora_target_modules=["q_proj", "query"]), ["'query', which matches no", "down_proj, embed_tokens"]),
        (dict(lora_target_modules=["gate_prj"]), ["Did you mean gate_proj?"]),
        (dict(lora_target_modules=["lm_head"]), ["--lora_modules_to_save lm_head"]),
        (dict(lora_modules_to_save=["head"]), ["--lora_modules_to_save names 'head'", "lm_head"]),
        (dict(trainer_args=["weight_decy=1"]), ["Did you mean weight_decay?"]),
        (dict(trainer_args=["weight_decay=much"]), ["wrong type", "number"]),
        (dict(trainer_args=["weight_decay"]), ["KEY=VALUE"]),
        (dict(trainer_args=["optim=adamx"]), ["adamx"]),
        (dict(trainer_args=["lr_scheduler_type=cosine_with_min_lr"]), ["min_lr"]),
        (dict(trainer_args=["optim=schedule_free_adamw"]), ["schedulefree"]),
        (dict(trainer_args=["eval_on_start=true"], eval_fraction=0), ["no rows are held out"]),
        (dict(recipe=dpo, beta=0), ["--beta is 0"]),
        (dict(trainer_args=["seed=1"]), ["Write --seed 1"]),
        (dict(trainer_args=["gradient_accumulation_steps=4"]), ["Set --batch_size and --max_memory"]),
        (dict(max_memory="10MiB"), ["does not fit in 0.01 GiB", "It needs about"]),
    ],
    ids=str,
)
def test_bad_flags(refusal, changes, words):
    said = refusal(**changes)
    assert all(word in said for word in words), said


def test_a_family_whose_decoder_trl_cannot_find(refusal, tmp_path):
    model = tiny.save_model(
        tmp_path / "model", "mixtral", model_type="llama4_text", intermediate_size_mlp=64, num_local_experts=2
    )
    assert "TRL cannot train Llama4ForCausalLM" in refusal(model=model, max_memory="1GiB")


def test_an_adapter_for_another_base(refusal, train, model_of, tmp_path):
    adapter = train(sft).folder
    assert f"was made for {model_of('llama')}, not for" in refusal(dpo, adapter=adapter, model=model_of("mistral"))

    same_name = tiny.save_model(tmp_path / Path(model_of("llama")).name, num_hidden_layers=3)
    assert "was made for" in refusal(dpo, adapter=adapter, model=same_name)

    # With its base gone, only the shapes can tell.
    settings = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": "/gone/model"}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    for changes, words in ((dict(intermediate_size=64), ", not ("), (dict(num_hidden_layers=1), "only one of the two")):
        said = refusal(dpo, adapter=adapter, model=model_of("llama", **changes), allow_changed_base=True)
        assert "was made for another base" in said and words in said


def test_an_adapter_that_is_misplaced_or_damaged(refusal, train):
    assert "a reward model's adapter" in refusal(dpo, adapter=train(reward, "reward").folder)
    adapter = train(sft).folder
    assert f"Write --adapter {adapter}" in refusal(model=adapter)
    assert "cannot go on from an adapter" in refusal(adapter=adapter, method="full")
    (adapter / "adapter_model.safetensors").write_bytes(b"half")
    assert "are damaged" in refusal(dpo, adapter=adapter)
    (adapter / "adapter_config.json").unlink()
    assert "Only a finished LoRA run has an adapter" in refusal(dpo, adapter=adapter)


def test_a_reward_model_can_start_from_an_sft_adapter(train):
    start = train(sft, "start")
    run = train(reward, adapter=start.folder, learning_rate=1e-6)
    assert 0 < tiny.distance({name: run.weights[name] for name in start.weights}, start.weights) < 1e-3


def test_mamba_in_4_bits(refusal, model_of):
    assert "Take --method lora" in refusal(model=model_of("mamba"))


def test_a_gated_model_is_explained():
    response = httpx.Response(403, request=httpx.Request("GET", "https://huggingface.co/owner/model"))
    with pytest.raises(InputError, match=r"owner/model is gated(?s:.*)hf auth login"), hub.explained("owner/model"):
        raise OSError("as transformers wraps it") from hub_errors.GatedRepoError("403", response=response)


def test_a_model_that_lacks_weights_is_not_trained_on_random_ones(train, model_of, tmp_path):
    path = shutil.copytree(model_of("llama"), tmp_path / "model") / "model.safetensors"
    save_file({name: weight for name, weight in load_file(path).items() if "lm_head" not in name}, path)
    with pytest.raises(InputError, match=r"lacks 1 weights, such as lm_head\.weight"):
        train(sft, model=path.parent)


def test_another_kind_of_quantization(refusal, model_of, tmp_path):
    path = shutil.copytree(model_of("llama"), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "gptq"}}))
    assert "quantized with gptq" in refusal(model=path.parent)
