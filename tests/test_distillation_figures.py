"""The manual's figures of distillation equal the stored results."""

import json

from test_published_figures import CELLS, RESULTS, ROOT, printed_as, rows_of

STORED = json.loads((RESULTS / "distillation.json").read_text())
MODELS = {
    "the teacher": ("teacher", "tuned"),
    "the student, before": ("distilled", "base"),
    "after `distill`": ("distilled", "tuned"),
    "after `generate --keep best` and `sft`": ("best", "tuned"),
}


def test_the_examples_figures_are_stored():
    for row in rows_of("docs/evidence.md", "Divergence from the teacher"):
        run, model = MODELS[row["Model"]]
        score = STORED[run]["models"][model]["exact_match"]
        assert row["Exact match"] == "{value:.0%} ({low:.0%} to {high:.0%})".format(**score)
        if own := STORED[run].get("on_own_answers"):
            printed = "{value:.3f} ({low:.3f} to {high:.3f})".format(**own[model]["divergence"])
            assert row["Divergence from the teacher"] == printed


def test_the_ratios_to_trl_are_those_of_the_stored_cells():
    *ours, theirs = (row for row in rows_of("docs/speed.md", "Times TRL") if "Trainer" in row)
    assert printed_as(theirs["Tokens per second"]) == "qwen2.5-3b:distill:trl-tuned" and ours
    for row in ours:
        found, wanted = (CELLS[printed_as(one["Tokens per second"])]["tokens_per_second"] for one in (row, theirs))
        assert row["Times TRL"] == f"{found / wanted:.2f}"
        assert f"{found / wanted:.2f} times" in (ROOT / "README.md").read_text()
