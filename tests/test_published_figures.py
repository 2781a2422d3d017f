"""The figures of the README and the manual equal the results that are stored in benchmarks/results."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
CELLS, EARLIER = (json.loads((RESULTS / f"{name}.json").read_text()) for name in ("h100", "earlier-commits"))
# A rate, with its peak memory in brackets.
RATE = re.compile(r"\d+,\d{3} \(\d+\.\d\)")
# For each row of the README: the workload, our contender, and Unsloth's.
HEADLINES = {
    "SFT, the default 16 rows a step": ("sft-16", "ours", "unsloth-tuned"),
    "SFT, 64 rows a step": ("sft", "ours", "unsloth-tuned"),
    "DPO, long prompts": ("dpo-long", "ours", "unsloth-tuned"),
    "DPO, short prompts": ("dpo-short", "ours", "unsloth-tuned"),
    "KTO": ("kto-long", "ours", "unsloth-tuned"),
    "ORPO": ("orpo-long", "ours", "unsloth-tuned"),
    "SFT in little memory": ("sft", "ours-small", "unsloth-default"),
    "DPO in little memory": ("dpo-long", "ours-small", "unsloth-default"),
    "SFT with [FP8]": ("sft", "ours-fp8", "unsloth-tuned"),
}


def rows_of(page, column):
    """The rows of the page's tables that have this column, each as a dict."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / page).read_text(), re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        found += [dict(zip(header, row, strict=True)) for row in rows if column in header]
    assert found
    return found


def text_of(page):
    return " ".join((ROOT / page).read_text().split())


def rates(cell):
    """Those of a cell, on each host (`@HOST`) and at each size of a peer's micro-batch (`:ROWS`)."""
    return [one["tokens_per_second"] for name, one in CELLS.items() if re.fullmatch(rf"{cell}([@:]\w+)?", name)]


def printed_as(text):
    """The name of the stored cell that has this rate and memory."""
    timed = {name: one for name, one in CELLS.items() if "tokens_per_second" in one}
    names = {f"{one['tokens_per_second']:,.0f} ({one['peak_memory'] / 2**30:.1f})": name for name, one in timed.items()}
    assert text in names
    return names[text]


@pytest.mark.parametrize("path", sorted(RESULTS.glob("*.json")), ids=lambda path: path.name)
def test_each_result_names_its_commit_and_host(path):
    stored = json.loads(path.read_text())
    results = stored if isinstance(stored, list) else [stored] if "commit" in stored else stored.values()
    assert results and all(one["commit"] and one["host"] for one in results)


def test_the_readmes_ratios_are_those_of_one_commit_on_one_machine():
    origins = set()
    for row in rows_of("README.md", "Llama-3-8B"):
        workload, ours, theirs = HEADLINES[row.pop("Workload").partition("(")[0]]
        for cell, text in ((f"{shape.lower()}:{workload}", text) for shape, text in row.items() if text):
            found = CELLS[f"{cell}:{ours}"]
            assert text == f"{found['tokens_per_second'] / max(rates(f'{cell}:{theirs}')):.2f}", cell
            origins.add((found["commit"], found["host"]))
    beside = (CELLS[f"{cell}:unsloth-tuned"] for cell in ("qwen2.5-3b:sft-16", "llama-3-8b:sft"))
    assert len(origins | {(one["commit"], one["host"]) for one in beside}) == 1


def test_the_readmes_figures_of_generation_are_stored():
    readme, chat = text_of("README.md"), json.loads((RESULTS / "generation.json").read_text())["chat"]
    for contender in ("ours", "trl-continuous-tuned"):
        assert f"takes {CELLS[f'qwen2.5-3b:grpo-long:{contender}']['seconds_per_step']:.1f} s." in readme
    assert f"writes {chat['tokens_per_second']:.0f} tokens a second" in readme


def test_each_rate_on_the_page_of_models_is_stored():
    stored = {f"{one['tokens_per_second']:,.0f}" for name, one in CELLS.items() if name.endswith(":sft:ours")}
    assert {row["Tokens/s"] for row in rows_of("docs/models.md", "Tokens/s")} == stored | {""}


def test_each_rate_on_the_speed_page_is_stored():
    printed = RATE.findall((ROOT / "docs/speed.md").read_text())
    assert len({printed_as(text) for text in printed}) > 40


def test_the_speed_pages_ratios_are_over_unsloths_best_cell_of_the_same_work():
    for row in rows_of("docs/speed.md", "Times Unsloth"):
        ours = printed_as(row["Ours"])
        shape, workload, contender = ours.split(":")
        assert shape.startswith(row["Shape"].partition(",")[0].lower()) and contender.startswith("ours")
        assert row.get("Share of the limit") in (None, "", f"{CELLS[ours]['share_of_limit']:.0%}")
        setting = "tuned" if "Unsloth, tuned" in row else "default"
        if row["Times Unsloth"]:
            best = max(rates(f"{shape}:{workload}:unsloth-{setting}"))
            assert CELLS[printed_as(row[f"Unsloth, {setting}"])]["tokens_per_second"] == best
            assert row["Times Unsloth"] == f"{CELLS[ours]['tokens_per_second'] / best:.2f}", ours


def test_the_margins_on_the_evidence_page_are_stored():
    for row in rows_of("docs/evidence.md", "Chosen preferred"):
        found = json.loads((RESULTS / f"{row['Run'].lower()}.json").read_text())["models"][row["Model"]]
        printed = [float(text.replace("\N{MINUS SIGN}", "-")) for text in re.split(r" \(| to ", row["Margin"][:-1])]
        assert printed == pytest.approx([found["margin"][key] for key in ("value", "low", "high")], abs=0.005)
        assert row["Chosen preferred"] == "{value:.0%} ({low:.0%} to {high:.0%})".format(**found["accuracy"])


def test_the_figures_of_generation_are_stored():
    for row in rows_of("docs/speed.md", "Seconds a step"):
        cell = CELLS[row["Cell"].strip("`")]
        assert row["Seconds a step"] == f"{cell['seconds_per_step']:.2f}"
        assert row["Gap"] == (f"{max(cell['sampler_gap']):.3f}" if cell["sampler_gap"] else "")
    stored = json.loads((RESULTS / "generation.json").read_text())
    for row in rows_of("docs/speed.md", "On an H100"):
        assert row["Tokens per second"] == f"{stored[row['On an H100'].strip('`')]['tokens_per_second']:,.0f}"


def test_the_figures_of_episodes_are_stored():
    on_h100, on_h200 = (json.loads((RESULTS / f"{name}.json").read_text()) for name in ("episodes", "episodes-h200"))
    page = text_of("docs/speed.md")
    said = "takes {episodes[seconds]:.2f} s, and one of plain answers of 256 tokens {plain[seconds]:.2f} s."
    assert f"{said} That is {{ratio:.2f}} times".format(**on_h100) in page
    for row in rows_of("docs/speed.md", "Waiting for tools"):
        run = on_h200[row.pop("A step of").split()[0]]
        parts = [run["sampling_parts"].get(name, 0) for name in ("decoding", "reading", "waiting")]
        seconds = run["seconds"], *parts, run["sampling_seconds"] - sum(parts), run["seconds"] - run["sampling_seconds"]
        assert list(row.values()) == [f"{one:.2f}" for one in seconds]


def test_the_changelogs_gains_at_the_default_batch_are_from_one_machine():
    for shape in ("qwen2.5-0.5b", "qwen3.5-4b"):
        now, before = CELLS[f"{shape}:sft-16:ours"], EARLIER[f"{shape}:sft-16:ours@e2c7c30"]
        assert now["host"] == before["host"]
        assert f"{now['tokens_per_second'] / before['tokens_per_second']:.1f} times" in text_of("CHANGELOG.md")


def test_the_wait_for_the_first_step_is_stored():
    cell = CELLS["qwen3.5-4b:sft-16:ours"]
    assert cell["cold_cache"] and f"ends {cell['seconds_to_first_step']:.0f} s after" in text_of("docs/speed.md")


def test_the_profiles_are_stored():
    for row in rows_of("docs/speed.md", "GPU busy"):
        head, *kernels = CELLS[row["Cell"].strip("`")]["profile"]
        products = sum(float(line.split()[0]) for line in kernels if re.search("nvjet|cutlass13device_kernel", line))
        assert f"busy for {row['GPU busy']} ms" in head and row["Matrix products"] == f"{products:.0f}"


def test_the_errors_of_fp8s_accumulation_are_stored():
    products = json.loads((RESULTS / "fp8-accumulation.json").read_text())["products"]
    for row in rows_of("docs/precision.md", "Fast accumulation"):
        worst = max(products[row.pop("Product").replace("`", "")].values(), key=lambda layer: layer["fast"])
        assert list(row.values()) == [f"{worst[key]:.2%}" for key in ("rounding", "fast", "full")]


def test_the_rewards_of_grpo_on_the_evidence_page_are_stored():
    stored = json.loads((RESULTS / "learning.json").read_text())
    for row in rows_of("docs/evidence.md", "Greedy, after"):
        for when, found in stored[row["Run"].strip("`")]["held_out"].items():
            interval = "{eval_reward:.2f} ({eval_reward_low:.2f} to {eval_reward_high:.2f})".format(**found)
            assert row[f"Reward {when}"] == interval


def test_the_figures_of_countdown_are_stored():
    for row in rows_of("docs/tasks.md", "Seconds a step"):
        stored = json.loads((RESULTS / row["Result"][1:].partition("]")[0]).read_text())
        assert row["Seconds a step"] == f"{stored['seconds_per_step']:.1f}"
        assert row["Peak memory, GiB"] == f"{stored['peak_memory'] / 2**30:.1f}"
