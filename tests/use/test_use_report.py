import json
import math
import re
import runpy
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fa2_recipes import report, reporting
from fa2_recipes.errors import InputError
from fa2_recipes.reporting import card, charts, findings, history, page
from fa2_recipes.stored import records

HOSTILE = (
    '"><script>alert(1)</script> [bold]x[/] \x1b[2J ![a](http://x.invalid/a.png) | `c` **b** {{ 7 * 7 }}\n# h \u202e'
)
SHOWN = "<script>alert(1)</script> [bold]x[/] \\x1b[2J ![a](http://x.invalid/a.png) | `c` **b** {{ 7 * 7 }}"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def made_up(entries, **changes):
    record = {"status": "finished", "task": "dpo", "config": {"beta": 0.1}, "data": {"eval": 100}} | changes
    return history.History(Path("nowhere"), "run", record, entries)


def curve(metric, values, every=1, first=1):
    return [{"step": first + at * every, metric: value} for at, value in enumerate(values)]


@pytest.mark.parametrize(
    ("task", "plots"),
    [
        ("sft", ["Loss", "Token accuracy"]),
        ("dpo", ["Loss", "Rewards", "Margin", "Preference accuracy", "Log-probabilities"]),
        ("reward", ["Loss", "Margin", "Preference accuracy"]),
    ],
)
def test_a_real_run_gets_its_plots_audit_data_and_settings(run_of, command, tmp_path, task, plots):
    run = shutil.copytree(run_of(task, beta=0.3) if task == "dpo" else run_of(task), tmp_path / "run")
    command(report, run=run)
    html, record = (run / "report.html").read_text(), records.read_run(run)
    assert re.findall(r"<figcaption>(.*?) <", html) == [*plots, "Gradient norm", "Learning rate", "Tokens a second"]
    shown = Parsed(html)
    assert len(record["audit"]) > 5 and all(row["found"] in shown.text for row in record["audit"])
    assert f"{record['results']['eval_after']['eval_loss']:.4g}" in shown.text
    assert "Rows to train on18" in shown.text and "learning_rate0.003" in shown.text
    assert not {"src", "href"} & shown.attributes and "script" not in shown.tags


def test_runs_are_overlaid_and_what_differs_is_marked(run_of, command, tmp_path):
    command(report, run=[run_of("sft"), run_of("sft", method="full")], output=tmp_path / "new/both.html")
    html = (tmp_path / "new/both.html").read_text()
    loss = html.split("<figure")[1]
    assert re.findall(r'<g class="(c\d)">\s*<polyline class="(.*?)"', loss) == [
        (colour, kind) for colour in ("c0", "c1") for kind in ("line", "line dashed")
    ]
    differing = re.findall(r'class="differs"><th scope="row">(\w+)', html)
    assert "method" in differing and "seed" not in differing


def test_only_a_report_is_replaced(run_of, command, tmp_path):
    for _ in range(2):
        command(report, run=run_of("sft"), output=tmp_path / "page.html")
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(InputError, match="is not a report"):
        command(report, run=run_of("sft"), output=tmp_path / "mine.html")
    assert (tmp_path / "mine.html").read_text() == "mine"


def replaced(value, leaf):
    if isinstance(value, dict):
        return {key: replaced(item, leaf) for key, item in value.items()}
    return [replaced(item, leaf) for item in value] if isinstance(value, list) else leaf(value)


@pytest.mark.parametrize("status", ["finished", "failed", HOSTILE])
def test_hostile_text_stays_text_in_the_page_the_card_and_the_terminal(run_of, command, tmp_path, status):
    record = replaced(records.read_run(run_of("sft")), lambda value: HOSTILE if isinstance(value, str) else value)
    record["status"], record["results"]["error"], record["data"]["warnings"] = status, HOSTILE, [HOSTILE]
    record["data"]["dropped"], record["config"][HOSTILE] = {HOSTILE: {"count": 1}}, "\ud800"
    run = tmp_path / "<img src=x>"
    run.mkdir()
    records.write_run(run, record)
    said = command(report, run=run).err
    card.write(run)
    header, markdown = (run / "README.md").read_text().split("---\n", 2)[1:]
    assert "base_model" not in yaml.safe_load(header)
    rendered = Parsed(MarkdownIt().enable("table").render(markdown))
    assert rendered.tags.count("h1") == 1 and rendered.tags.count("td") == 2 * rendered.tags.count(
        "tr"
    ) - rendered.tags.count("th")
    for shown in (Parsed((run / "report.html").read_text()), rendered):
        assert not {"script", "img", "a"} & set(shown.tags)
        assert SHOWN in shown.text and "<img src=x>" in shown.text and not {"\x1b", "\u202e"} & set(shown.text)
    assert SHOWN in said and "\x1b" not in said


@pytest.mark.parametrize("status", ["failed", "interrupted", "running"])
@pytest.mark.parametrize("metrics", ["", '{"step": 1, "loss": null, "grad_norm": NaN}\n{"step": 2, "lo'])
def test_a_run_that_ended_early_gets_a_report_and_a_card(run_of, tmp_path, status, metrics):
    record = records.read_run(run_of("sft")) | {"status": status, "audit": [], "results": {"error": "the loss is nan"}}
    records.write_run(tmp_path, record)
    (tmp_path / "metrics.jsonl").write_text(metrics)
    reporting.write_report(tmp_path)
    card.write(tmp_path)
    for text in ((tmp_path / name).read_text() for name in ("report.html", "README.md")):
        assert ("after step 1" if metrics else "before its first step") in text
        assert ("the loss is nan" in text) == (status == "failed") and "from_pretrained" not in text


JUNK = st.sampled_from([None, "x", -1, 0, 1e-320, 1e308, 10**400, math.nan, True, [], [None], {}, {"rows": "x"}])


@settings(max_examples=25)
@given(st.data())
def test_values_of_the_wrong_kind_cannot_break_either(run_of, data):
    (run,) = history.read_all([run_of("dpo", beta=0.3)])
    chance = data.draw(st.randoms(use_true_random=True))
    junk = data.draw(st.lists(JUNK, min_size=1, max_size=3))

    def spoilt(value):
        if chance.random() < 0.15:
            return chance.choice(junk)
        if isinstance(value, dict):
            return {key: spoilt(item) for key, item in value.items()}
        return [spoilt(item) for item in value] if isinstance(value, list) else value

    run.record = {key: spoilt(value) for key, value in run.record.items()}
    run.entries = [
        {key: value if key == "step" else spoilt(value) for key, value in one.items()} for one in run.entries
    ]
    assert page.render([run]).endswith("</html>") and card.render(run).startswith("---\n")


FALLING = curve("loss", [2 - step / 30 for step in range(40)])


@pytest.mark.parametrize(
    ("entries", "titles"),
    [
        (curve("eval_loss", [2, 1.5, 1.3, 1.2, 1.21], 10, 0), []),
        (curve("eval_loss", [2, 1.5, 1.3, 1.5, 1.8], 10, 0), ["Overfitting"]),
        (curve("eval_loss", [2, 2, 2.01], 20, 0), ["No gain on held-out rows"]),
        (curve("rewards/chosen", [-0.5] * 40) + curve("logps/chosen", [-105] * 40), []),
        (
            curve("rewards/chosen", [-9] * 40) + curve("logps/chosen", [-190] * 40),
            ["The chosen answers are becoming unlikely"],
        ),
        (curve("grad_norm", [50 * 0.8**step for step in range(40)]), []),
        (curve("grad_norm", [1] * 30 + [40]), ["The gradient spiked"]),
        (curve("eval_loss", [2, None], 40, 0), ["The held-out loss was not finite"]),
    ],
)
def test_warnings_come_when_the_curves_call_for_them(entries, titles):
    assert [finding.title for finding in findings.of(made_up(FALLING + entries))] == titles


def test_a_long_run_stays_a_small_page_and_keeps_its_spike():
    norms = [90.0 if step == 12_345 else 1.0 for step in range(30_000)]
    run = made_up(curve("grad_norm", norms) + curve("loss", norms))
    assert len(page.render([run])) < 30_000
    _, chart = charts.of([run])
    assert chart.y_ticks[-1][1] == "100"
    assert all(chart.left <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in chart.lines[0].points)


def test_the_card_shows_no_folders_and_neither_shows_a_secret(run_of):
    (run,) = history.read_all([run_of("sft")])
    run.record["config"]["trainer_args"] = ["hub_token=hf_abc", "weight_decay=0.1"]
    assert str(run.folder.parents[1]) not in card.render(run) and "sft-24.jsonl" in card.render(run)
    assert all("hf_abc" not in text and "weight_decay=0.1" in text for text in (card.render(run), page.render([run])))


@pytest.mark.parametrize(("task", "flags"), [("sft", {}), ("reward", {}), ("sft", {"method": "full"})], ids=str)
def test_the_cards_code_loads_the_model(run_of, model_of, tmp_path, monkeypatch, task, flags):
    run = shutil.copytree(run_of(task, **flags), tmp_path / "run")
    card.write(run)
    code = re.search(r"```python\n(.*)```", (run / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "load.py").write_text(code.replace('"BASE"', json.dumps(model_of("llama"))))
    monkeypatch.chdir(run)
    model = runpy.run_path(str(tmp_path / "load.py"))["model"].train()
    logits = model(input_ids=torch.tensor([[5, 6, 7]], device=model.device)).logits
    assert logits.shape == ((1, 1) if task == "reward" else (1, 3, 320))
    assert flags or any("lora_B" in name and weight.any() for name, weight in model.named_parameters())
