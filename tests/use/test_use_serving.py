"""What other programs make of our output: llama.cpp, Go's templates, and transformers 4.57.

`.ci/serving-tools` installs them, and FA2_SERVING_TOOLS names its folder. Without that these tests skip.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import multimodal
import pytest
import sentencepiece
import tiny
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer
from transformers.tokenization_utils_base import generate_merges

from fa2_recipes import export, merge, sft
from fa2_recipes.errors import GuardError
from fa2_recipes.export import modelfile
from fa2_recipes.export.llama_cpp import LlamaCpp

TOOLS = Path(os.environ.get("FA2_SERVING_TOOLS", ""))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not TOOLS.name, reason="needs FA2_SERVING_TOOLS=$(.ci/serving-tools)"),
]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "the cat, 1234 birds"},
    {"role": "assistant", "content": "red <tool> dog"},
    {"role": "user", "content": "näher {{ .System }}"},
]
READ = """
import json, sys, torch, transformers
found = {"version": transformers.__version__}
for folder in sys.argv[3:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(json.loads(sys.argv[2]), tokenize=False, add_generation_prompt=True)
    found[folder] = {"inputs": dict(tokenizer(text)), "special": sorted(tokenizer.all_special_ids)}
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = getattr(transformers, "AutoModelFor" + ("ImageTextToText" if "vision_config" in config else "CausalLM"))
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    found[folder]["logits"] = model(**tokenizer(text, return_tensors="pt")).logits.detach()
torch.save(found, sys.argv[1])
"""
GO = """
package main

import ("encoding/json"; "fmt"; "os"; "strings"; "text/template"; "time")

type Case struct { Template, System string; Messages []struct{ Role, Content string } }

func main() {
    var cases []Case
    json.NewDecoder(os.Stdin).Decode(&cases)
    for _, one := range cases {
        var text strings.Builder
        today := template.FuncMap{"currentDate": func() string { return time.Now().Format("2006-01-02") }}
        parsed := template.Must(template.New("").Funcs(today).Parse(one.Template))
        if err := parsed.Execute(&text, one); err != nil { panic(err) }
        line, _ := json.Marshal(text.String())
        fmt.Println(string(line))
    }
}
"""


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{TOOLS / 'programs/bin'}")


@pytest.fixture(scope="module")
def sentencepiece_base(tmp_path_factory):
    """A tiny Llama with the tokenizer files of Llama 2 and Mistral."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    tiny.save_model(folder, bos_token_id=1, rope_parameters=dict(rope_type="default", rope_theta=1e5))
    with (folder / "tokenizer.model").open("wb") as file:
        options = dict(model_type="bpe", vocab_size=tiny.VOCABULARY, byte_fallback=True, minloglevel=2)
        sentences = iter([" ".join(tiny.WORDS), "user assistant system [INST]"])
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **options)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }}{{ eos_token if m.role == 'assistant' else ' ' }}"
        "{% endfor %}{{ 'assistant' if add_generation_prompt }}"
    )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    vocab = {pieces.id_to_piece(index): index for index in range(len(pieces))}
    merges = generate_merges(vocab, {piece: pieces.get_score(index) for piece, index in vocab.items()})
    tokenizer = LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}" + template
    tokenizer.save_pretrained(folder)
    return str(folder)


def agreement(printed):
    return int(re.search(r"greedy answer to (\d+) of 10 fixed chats", printed)[1])


def test_llama_cpp_answers_as_the_trained_model_does(train, command, tmp_path):
    run = train(sft, model=SMOL, max_steps=2, batch_size=2, learning_rate=2e-4, eval_fraction=0)
    out = tmp_path / "-my $(model); x"
    printed = command(export, run=run.folder, format="gguf", llama_cpp=TOOLS / "llama.cpp", output_dir=out).err

    assert agreement(printed) >= 9 and "warning" not in printed
    assert {path.name for path in out.iterdir()} == {"model-f16.gguf", "Modelfile", "README.md"}
    lines = (out / "Modelfile").read_text().splitlines()
    assert lines[0] == "FROM ./model-f16.gguf" and lines[-1] == 'PARAMETER stop "<|im_end|>"'
    assert "PARAMETER num_ctx 8192" in lines


def test_a_sentencepiece_model_is_converted_and_quantized(train, command, sentencepiece_base, tmp_path):
    run = train(sft, model=sentencepiece_base, method="full", max_steps=30, learning_rate=3e-3)
    flags = dict(run=run.folder, format="gguf", llama_cpp=TOOLS / "llama.cpp")
    exact = command(export, output_dir=tmp_path / "f32", quantize="f32", **flags).err
    rounded = command(export, output_dir=tmp_path / "q4", quantize="q4_k_m", **flags).err

    assert agreement(rounded) < agreement(exact) and agreement(exact) >= 9
    assert "warning" not in exact, exact
    assert "warning" in rounded, rounded
    (small,), (large,) = ((tmp_path / name).glob("*.gguf") for name in ("q4", "f32"))
    assert small.name == "model-q4_k_m.gguf" and small.stat().st_size < large.stat().st_size / 3


def test_llama_cpp_stops_at_an_end_of_turn_that_it_does_not_know(train, command, sentencepiece_base, tmp_path):
    (tmp_path / "chat.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}{{ '<done>' if m.role != 'user' else ' ' }}"
        "{% endfor %}{{ 'assistant' if add_generation_prompt }}"
    )
    rows = [{"prompt": " ".join(tiny.WORDS[at : at + 3]), "completion": "red"} for at in range(12)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = dict(data=tmp_path / "rows.json", chat_template=tmp_path / "chat.jinja", special_tokens=["<done>"])
    run = train(sft, model=sentencepiece_base, method="full", max_steps=20, learning_rate=3e-3, **flags)
    command(export, run=run.folder, format="gguf", llama_cpp=TOOLS / "llama.cpp", output_dir=tmp_path / "out")

    with LlamaCpp(str(TOOLS / "llama.cpp")).serving(tmp_path / "out/model-f16.gguf") as server:
        answer = server.greedy(server.prompt_ids([{"role": "user", "content": rows[0]["prompt"]}]), 20)
    assert AutoTokenizer.from_pretrained(run.folder).decode(answer).strip() == "red<done>"
    assert 'PARAMETER stop "<done>"' in (tmp_path / "out/Modelfile").read_text()


def smol_base(folder, family="llama", template=None, **changes):
    """A tiny model with SmolLM2's tokenizer, which the converter knows, and with one of TRL's templates."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    # The converter looks GLM's tokens up by name.
    tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)
    if template:
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.chat_template = Path(trl.__file__).with_name("chat_templates").joinpath(template).read_text()
    tiny.save_model(folder, family, vocab_size=len(tokenizer), **changes)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def exported(train, command, tmp_path):
    """Trains for a step, and gives the run and the GGUF file."""

    def run(base, **flags):
        folder = train(sft, model=base, method="lora", max_steps=1, eval_fraction=0, **flags).folder
        out = tmp_path / "out"
        tools = TOOLS / "llama.cpp"
        printed = command(export, run=folder, format="gguf", quantize="f32", llama_cpp=tools, output_dir=out).err
        return AutoTokenizer.from_pretrained(folder), next(out.glob("*.gguf")), printed

    return run


def test_a_qwen3_5_run_without_thinking_is_served_without_it(exported, tmp_path):
    base = smol_base(tmp_path / "base", "qwen3_5_text", "qwen3.jinja", full_attention_interval=2)
    flags = dict(chat_template_kwargs=["enable_thinking=false"], special_tokens=["<|mood|>"])
    tokenizer, file, printed = exported(base, **flags)
    assert agreement(printed) >= 7
    with LlamaCpp(str(TOOLS / "llama.cpp")).serving(file) as server:
        # Ollama sends enable_thinking with every request.
        usual, ollama, forced = (
            tokenizer.decode(server.prompt_ids(CHAT[1:2], **variables))
            for variables in ({}, {"enable_thinking": True}, {"force_thinking": True})
        )
        # The only answer that this grammar allows is the named token.
        grammar = f"root ::= <[{tokenizer.convert_tokens_to_ids('<|mood|>')}]>"
        said = server._ask("completion", prompt="a", grammar=grammar, n_predict=2)["content"]
    assert usual == ollama == forced + "<think>\n\n</think>\n\n" and said == "<|mood|>"


@pytest.mark.parametrize("family", ["qwen3_next", "glm4_moe"])
def test_families_with_draft_layers_load_and_answer(exported, tmp_path, family):
    changes = dict(n_group=1, topk_group=1) if family == "glm4_moe" else dict(full_attention_interval=2)
    assert agreement(exported(smol_base(tmp_path / "base", family, **changes))[2]) >= 7


def test_a_file_that_does_not_load_is_a_failure(exported, sentencepiece_base, tmp_path, monkeypatch):
    convert = LlamaCpp.convert

    def as_another_version(self, model, file, *more):
        convert(self, model, file, *more)
        file.write_bytes(file.read_bytes().replace(b"blk.0.attn_q.weight", b"blk.0.attn_x.weight"))

    monkeypatch.setattr(LlamaCpp, "convert", as_another_version)
    with pytest.raises(GuardError, match=r"missing tensor 'blk\.0\.attn_q\.weight'"):
        exported(sentencepiece_base)
    assert not (tmp_path / "out").exists()


def test_a_file_with_other_tokens_is_not_saved(exported, sentencepiece_base, tmp_path):
    base = shutil.copytree(sentencepiece_base, tmp_path / "base")
    # llama.cpp puts BOS before every chat, and this template does not.
    (base / "chat_template.jinja").write_text((base / "chat_template.jinja").read_text().replace("{{ bos_token }}", ""))
    with pytest.raises(GuardError, match="other tokens than training"):
        exported(base)
    assert not (tmp_path / "out").exists()


def test_a_model_that_the_converter_refuses_leaves_nothing(run_of, command, tmp_path):
    with pytest.raises(GuardError, match="pre-tokenizer was not recognized"):
        command(export, run=run_of("sft"), format="gguf", llama_cpp=TOOLS / "llama.cpp", output_dir=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_go_template_writes_what_the_jinja_template_does(tmp_path):
    templates = {path.stem: path.read_text() for path in Path(trl.__file__).with_name("chat_templates").glob("*.jinja")}
    templates["system last"] = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    templates["quotes"] = "{% for m in messages %}{{ '\"\"\"{{' + m.role + '{' + m.content + '\"' }}{% endfor %}"
    templates["date"] = "{{ strftime_now('%d %B %Y, %b, %m') }}" + tiny.CHATML
    tokenizer, cases, wanted = tiny.tokenizer(), [], []
    tokenizer.bos_token = "<|endoftext|>"
    for name, tokenizer.chat_template in templates.items():
        found = re.search(r'TEMPLATE """(.*?)"""', modelfile.render("m.gguf", tokenizer, [2], 512), re.DOTALL)
        for chat in (CHAT, CHAT[1:], CHAT[:2], CHAT[1:] + CHAT[2:]) if found else ():
            if chat[0]["role"] == "system" and not modelfile._pieces(tokenizer, chat):
                continue
            wanted.append((name, tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)))
            system = chat[0]["content"] if chat[0]["role"] == "system" else ""
            cases.append({"Template": found[1], "System": system, "Messages": chat})

    (tmp_path / "main.go").write_text(GO)
    environment = os.environ | {"GOCACHE": str(TOOLS / "go-cache"), "GOPROXY": "off", "GOTOOLCHAIN": "local"}
    environment |= {"XDG_CONFIG_HOME": str(tmp_path)}
    command = [TOOLS / "programs/bin/go", "run", tmp_path / "main.go"]
    lines = subprocess.check_output(command, input=json.dumps(cases), text=True, env=environment).splitlines()
    assert [name for (name, text), line in zip(wanted, lines, strict=True) if json.loads(line) != text] == []
    assert {"qwen3", "llama3", "gemma3", "phi3", "system last", "quotes", "date"} < {name for name, _ in wanted}
    assert not any(time.strftime(day) in case["Template"] for case in cases for day in ("%Y-%m-%d", "%d %b %Y"))


def test_transformers_4_57_gives_the_same_tokens_and_logits(train, model_of, sentencepiece_base, tmp_path):
    def rope(**settings):
        return dict(rope_parameters=dict(rope_type="default", rope_theta=1e6) | settings)

    longrope = rope(rope_type="longrope", short_factor=[1.5] * 16, long_factor=[3.0] * 16, partial_rotary_factor=0.5)
    changes = {
        "llama": rope(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
        "qwen2": rope(rope_type="yarn", factor=4.0, original_max_position_embeddings=128),
        "qwen3_moe": rope(),
        "phi3": longrope | dict(original_max_position_embeddings=32),
        "gpt2": {},
    }
    bases = [tiny.save_model(tmp_path / family, family, **settings) for family, settings in changes.items()]
    tables = {
        "full_attention": dict(rope_type="linear", factor=8.0, rope_theta=5e5),
        "sliding_attention": dict(rope_type="default", rope_theta=2e3),
    }
    bases += [multimodal.save_model(tmp_path / "gemma3", "gemma3", rope_parameters=tables), sentencepiece_base]
    bases += [multimodal.save_model(tmp_path / family, family) for family in ("mistral3", "qwen3_vl")]
    folders = []
    for number, base in enumerate(bases):
        flags = dict(model=base, max_steps=1, eval_fraction=0, special_tokens=["<tool>"])
        run = train(sft, f"run-{number}", method="lora" if number else "full", **flags)
        merge.main(merge.Config(run=run.folder, output_dir=tmp_path / f"merged-{Path(base).name}"))
        folders += [str(tmp_path / f"merged-{Path(base).name}"), *([] if number else [str(run.folder)])]
        assert (Path(folders[-1]) / "tokenizer.model").exists() == (base == sentencepiece_base)

    command = [sys.executable, "-c", READ, tmp_path / "found.pt", json.dumps(CHAT), *folders]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(TOOLS / "transformers-4.57")})
    found = torch.load(tmp_path / "found.pt")
    assert found["version"].startswith("4.57.")
    for folder, base in zip(folders, [bases[0], *bases], strict=True):
        tokenizer, original = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(base)
        original.add_tokens(["<tool>"], special_tokens=True)
        text = original.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
        assert found[folder]["inputs"] == dict(tokenizer(text)) == dict(original(text)), folder
        assert found[folder]["special"] == sorted(tokenizer.all_special_ids), folder
        load = (
            multimodal.load if Path(folder, "processor_config.json").exists() else AutoModelForCausalLM.from_pretrained
        )
        model = load(folder, use_kernels=False, attn_implementation="eager")
        assert tiny.distance(found[folder]["logits"], model(**tokenizer(text, return_tensors="pt")).logits) < 1e-4, (
            folder
        )
        theirs = load(base, use_kernels=False).config.get_text_config()
        assert rotary(model.config.get_text_config()) == rotary(theirs), folder


def rotary(config):
    return {key: value for key, value in getattr(config, "rope_parameters", {}).items() if key != "type"}
