"""The manual's figures of distillation equal the stored results."""

import json

from test_published_figures import RESULTS, rows_of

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
