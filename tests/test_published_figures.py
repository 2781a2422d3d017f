"""The figures of the README and the manual equal the results that are stored in benchmarks/results."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
CELLS = json.loads((RESULTS / "h100.json").read_text())
# A rate, with its peak memory in brackets.
RATE = re.compile(r"\d+,\d{3} \(\d+\.\d\)")
# For each row of the README: the workload, our contender, and Unsloth's.
HEADLINES = {
    "SFT": ("sft", "ours", "unsloth-tuned"),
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


def test_the_readmes_ratios_are_those_of_the_stored_results():
    for row in rows_of("README.md", "Llama-3-8B"):
        workload, ours, theirs = HEADLINES[row.pop("Workload").partition("(")[0]]
        for shape, text in row.items():
            cell = f"{shape.lower()}:{workload}"
            ratios = sorted(rate / max(rates(f"{cell}:{theirs}")) for rate in rates(f"{cell}:{ours}"))
            ends = dict.fromkeys(f"{ratio:.2f}" for ratio in ratios[:1] + ratios[-1:])
            assert text.partition(",")[0] == " to ".join(ends), cell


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
    page = " ".join((ROOT / "docs/speed.md").read_text().split())
    said = "takes {episodes[seconds]:.2f} s, and one of plain answers of 256 tokens {plain[seconds]:.2f} s."
    assert f"{said} That is {{ratio:.2f}} times".format(**on_h100) in page
    for row in rows_of("docs/speed.md", "Waiting for tools"):
        run = on_h200[row.pop("A step of").split()[0]]
        parts = [run["sampling_parts"].get(name, 0) for name in ("decoding", "reading", "waiting")]
        seconds = run["seconds"], *parts, run["sampling_seconds"] - sum(parts), run["seconds"] - run["sampling_seconds"]
        assert list(row.values()) == [f"{one:.2f}" for one in seconds]


def test_the_rates_of_replayed_steps_are_stored():
    cells = json.loads((RESULTS / "replay-h200.json").read_text())
    for row in rows_of("docs/speed.md", "Not replayed"):
        for column, contender in (("Replayed", "ours"), ("Not replayed", "ours-unreplayed")):
            rate = cells[f"{row['Shape'].lower()}:sft-16:{contender}"]["tokens_per_second"]
            assert row[column] == f"{rate:,.0f}"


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
