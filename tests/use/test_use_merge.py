import json
import re
import shutil

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, BitsAndBytesConfig

from fa2_recipes import merge, precision
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.errors import GuardError, InputError
from fa2_recipes.export import destination, merging
from fa2_recipes.export.drift import Probe
from fa2_recipes.stored import records
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import Variants

IDS = torch.arange(3, 43).view(2, 20)
NF4 = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
ON_CPU = dict(device_map="cpu", use_kernels=False, attn_implementation="eager")


def stock_model(run, auto=AutoModelForCausalLM, **options):
    """The run's model as transformers and PEFT load it, computing in fp32."""
    record = records.read_run(run)
    if record["config"]["method"] == "full":
        return auto.from_pretrained(run, **ON_CPU)
    if record["config"]["method"] == "qlora":
        options["quantization_config"] = BitsAndBytesConfig(**NF4)
    dtype = precision.policy.DTYPES[record["results"]["precision"]]
    base = auto.from_pretrained(record["base_model"], dtype=dtype, **ON_CPU, **options)
    precision.set_compute_dtype(base, torch.float32)
    precision.cast_frozen(base.requires_grad_(False), torch.float32)
    return PeftModel.from_pretrained(base, run)


def opened(run):
    return Variants(SavedModel(OpenFlags(run=run)), None)


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS).logits


@pytest.mark.parametrize(
    ("family", "flags", "tied"),
    [
        ("llama", {}, False),
        ("llama", {"precision": "bf16"}, False),
        ("llama", {"method": "full"}, False),
        ("llama", {"use_dora": True, "use_rslora": True}, False),
        ("gpt2", {}, True),
        ("gpt2", {"method": "lora"}, True),
        ("gemma2", {}, True),
        ("qwen3_moe", {"method": "lora"}, False),
        ("qwen2", {"lora_modules_to_save": ("embed_tokens", "lm_head")}, True),
        ("qwen2", {"lora_target_modules": ("embed_tokens", "q_proj")}, False),
    ],
    ids=str,
)
def test_the_merged_model_computes_what_the_adapter_model_does(run_of, command, tmp_path, family, flags, tied):
    run = run_of("sft", family, **flags) if family != "llama" else run_of("sft", **flags)
    printed = command(merge, run=run, output_dir=tmp_path / "out", dtype="fp32")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out", **ON_CPU)
    assert tiny.distance(logits(merged), logits(stock_model(run))) < 1e-5
    assert (merged.get_output_embeddings().weight is merged.get_input_embeddings().weight) == tied
    assert merged.dtype == torch.float32 and not hasattr(merged.config, "quantization_config")
    assert "0.0% of the run's effect" in printed.err and "warning" not in printed.err


def test_qlora_is_merged_into_the_dequantized_weights(run_of, command, model_of, tmp_path):
    run = run_of("sft")
    command(merge, run=run, output_dir=tmp_path / "out")
    usual = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_of("llama"), **ON_CPU), run)
    ours, wanted = logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out", **ON_CPU)), logits(stock_model(run))
    assert tiny.distance(logits(usual.merge_and_unload()), wanted) > 1000 * tiny.distance(ours, wanted)


def test_a_base_that_is_stored_in_4_bits_merges(run_of, command, model_of, tmp_path):
    stored = AutoModelForCausalLM.from_pretrained(
        model_of("llama"), quantization_config=BitsAndBytesConfig(**NF4), **ON_CPU
    )
    stored.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    run = run_of("sft", model=tmp_path / "base")
    command(merge, run=run, output_dir=tmp_path / "out")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out", **ON_CPU)
    assert tiny.distance(logits(merged), logits(PeftModel.from_pretrained(stored.train(), run).train())) < 1e-5


@pytest.mark.parametrize(
    "settings", [{"use_dora": True}, {"use_rslora": True, "trainable_token_indices": [5, 6]}], ids=str
)
def test_an_adapter_from_elsewhere_keeps_its_features(run_of, command, model_of, tmp_path, settings):
    base = AutoModelForCausalLM.from_pretrained(model_of("llama"), **ON_CPU)
    lora = LoraConfig(target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", **settings)
    get_peft_model(base, lora).save_pretrained(tmp_path / "start")
    run = run_of("sft", adapter=tmp_path / "start")
    command(merge, run=run, output_dir=tmp_path / "out")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out", **ON_CPU)
    assert tiny.distance(logits(merged), logits(stock_model(run))) < 1e-5


def test_a_reward_model_keeps_its_head(run_of, command, tmp_path):
    run, auto = run_of("reward"), AutoModelForSequenceClassification
    command(merge, run=run, output_dir=tmp_path / "out")
    merged = auto.from_pretrained(tmp_path / "out", **ON_CPU)
    assert tiny.distance(logits(merged), logits(stock_model(run, auto, num_labels=1))) < 1e-5


def test_the_folder_has_the_template_and_stops_where_it_ends_a_turn(run_of, command, model_of, tmp_path):
    run = run_of("sft", model=model_of("llama", eos_token_id=0))
    command(merge, run=run, output_dir=tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    generation = AutoModelForCausalLM.from_pretrained(tmp_path / "out", **ON_CPU).generation_config
    assert tokenizer.chat_template == tiny.CHATML
    assert generation.eos_token_id == [tokenizer.convert_tokens_to_ids("<|im_end|>"), 0]
    assert "library_name: transformers" in (tmp_path / "out/README.md").read_text()
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1


def test_shards_hold_the_same_weights_under_the_published_names(run_of, model_of, tmp_path):
    run = run_of("sft", "qwen3_moe", method="lora")
    merging.write(opened(run), tmp_path, torch.float32, shard_bytes=1)
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) == 5
    assert places.keys() == load_file(f"{model_of('qwen3_moe')}/model.safetensors").keys()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path, **ON_CPU)
    assert tiny.distance(logits(merged), logits(stock_model(run))) < 1e-5


def test_rounding_is_judged_against_the_last_runs_own_effect(run_of, command, tmp_path):
    strong = command(merge, run=run_of("sft"), output_dir=tmp_path / "sft", dtype="bf16").err
    faint = run_of("dpo", adapter=run_of("sft"), learning_rate=1e-6)
    weak = command(merge, run=faint, output_dir=tmp_path / "dpo", dtype="bf16").err
    shares = [float(re.search(r"([\d.]+)% of the run's effect", text)[1]) for text in (strong, weak)]
    assert 0 < shares[0] < 25 < shares[1]
    assert "warning" not in strong and "--dtype auto keeps it" in weak
    assert {weight.dtype for weight in load_file(tmp_path / "dpo/model.safetensors").values()} == {torch.bfloat16}


def test_the_check_sees_a_merged_model_that_is_wrong_or_not_whole(run_of, model_of, tmp_path):
    probe = Probe(opened(run_of("sft", "gpt2", method="lora")))
    assert probe.drift(model_of("gpt2")) == pytest.approx(probe.effects()["base"], rel=1e-3)
    assert probe.effects()["base"] > 0.02
    shutil.copytree(model_of("gpt2"), tmp_path / "cut")
    weights = load_file(tmp_path / "cut/model.safetensors")
    save_file(
        {name: w.clone() for name, w in weights.items() if "ln_f" not in name}, tmp_path / "cut/model.safetensors"
    )
    with pytest.raises(GuardError, match="does not load whole"):
        probe.drift(tmp_path / "cut")


@pytest.mark.parametrize("target", ["run", "run/run.json", "run/run.json/inside", "."])
def test_nothing_is_ever_replaced(run_of, command, tmp_path, target):
    shutil.copytree(run_of("sft"), tmp_path / "run")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(InputError, match="another --output_dir"):
        command(merge, run=tmp_path / "run", output_dir=tmp_path / target)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_the_output_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(KeyboardInterrupt), destination.new_folder(str(tmp_path / "out")) as folder:
        (folder / "half").write_text("written")
        assert not (tmp_path / "out").exists()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())

    (tmp_path / "out").mkdir()
    with pytest.raises(GuardError, match="not empty"), destination.new_folder(str(tmp_path / "out")) as folder:
        (folder / "ours").write_text("written")
        (tmp_path / "out/theirs").write_text("came in the meantime")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "theirs"]
