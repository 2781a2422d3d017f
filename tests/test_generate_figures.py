"""The figures on the page of `generate` equal the stored results."""

import json

from test_published_figures import RESULTS, rows_of


def test_the_growth_with_the_rows_is_stored():
    sizes = json.loads((RESULTS / "generate-growth.json").read_text())["sizes"]
    for row in rows_of("docs/generate.md", "Peak memory, MiB"):
        found = sizes[row["Rows"].replace(",", "")]
        assert (row["CPU seconds"], row["Peak memory, MiB"]) == (
            f"{found['cpu_seconds']:.1f}",
            f"{found['peak_bytes'] / 2**20:,.0f}",
        )


def test_the_rates_are_stored():
    stored = json.loads((RESULTS / "generate-rate.json").read_text())
    for row in rows_of("docs/generate.md", "Timed"):
        assert row["Tokens per second"] == f"{stored[row['Timed'].strip('`')]['tokens_per_second']:,.0f}"
    assert stored["equal"] == stored["rows"] == 5000
