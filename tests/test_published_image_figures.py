"""The manual's figures on images equal the stored results."""

import json

from test_published_figures import RESULTS, ROOT, rows_of

CELLS, RECEIPTS = (json.loads((RESULTS / f"{name}.json").read_text()) for name in ("images", "receipts"))


def test_the_rates_with_images_are_stored():
    readme = " ".join((ROOT / "README.md").read_text().split())
    for row in rows_of("docs/speed.md", "Our rows a second"):
        ours, theirs = (CELLS.get(f"{row['Shape']}:{row['Task']}:{who}".lower()) for who in ("ours", "unsloth"))
        assert row["Our rows a second"] == f"{ours['rows_per_second']:.1f}"
        assert row["Our peak GiB"] == f"{ours['peak_memory'] / 2**30:.1f}"
        assert row["Unsloth, tuned"] == (f"{theirs['rows_per_second']:.1f}" if theirs else "")
        assert row["Ratio"] == (f"{ours['rows_per_second'] / theirs['rows_per_second']:.2f}" if theirs else "")
        assert not row["Shape"].startswith("Qwen") or f"{row['Ratio']} for {row['Task']}" in readme


def test_the_figures_of_the_receipts_are_stored():
    scored = [*RECEIPTS["held_out"]["models"].values(), RECEIPTS["shuffled"]["models"]["tuned"]]
    printed = [row["`exact_match` (95% interval)"] for row in rows_of("docs/evidence.md", "Held-out receipts")]
    assert printed == ["{value:.0%} ({low:.0%} to {high:.0%})".format(**one["exact_match"]) for one in scored]

    page, answers = " ".join((ROOT / "docs/evidence.md").read_text().replace("\\\n", "").split()), RECEIPTS["answers"]
    assert all(f"fa2-recipes {command}" in page for command in RECEIPTS["commands"])
    in_cents = [answer.replace(".", "") for answer in answers["base"]]
    assert f"right total for {sum(map(str.__eq__, in_cents, answers['reference']))} of the 32" in page
    assert answers["merged"] == answers["tuned"] and "10 of 10 held-out prompts with images" in RECEIPTS["gguf"][-1]
