"""What a user writes into a run's model card stays there, and goes into the models made from the run."""

import tarfile
from pathlib import Path

import pytest
import yaml

from fa2_recipes import export, merge, sft
from fa2_recipes.reporting import card
from fa2_recipes.reporting.card_edits import carry_over
from fa2_recipes.stored import records

LICENCE = "\n## Licence\n\nMIT, © Ana.\n\n```text\nKeep this notice.\n```\n"


def edit(folder):
    path = folder / "README.md"
    text = path.read_text().replace("---\n", "---\nlicense: mit\n", 1).replace("\n## Use", "\nIt routes.\n\n## Use")
    path.write_text(text + LICENCE)


def assert_is_edited_and_says(folder, library, *texts):
    text = (folder / "README.md").read_text()
    header = yaml.safe_load(text.split("---\n")[1])
    assert (header["license"], header["library_name"]) == ("mit", library)
    assert text.endswith(LICENCE) and text.count("It routes.") == text.count("| Steps |") == 1
    assert all(one in text for one in texts)
    return text


def test_edits_survive_more_steps_and_go_into_merge_and_export(train, command, tmp_path):
    flags = dict(method="lora", save_steps=1)
    folder = train(sft, max_steps=1, **flags).folder
    edit(folder)
    train(sft, max_steps=2, **flags)
    assert_is_edited_and_says(folder, "peft", "| Steps | 2 |", "| max_steps | 2 |")

    command(merge, run=folder, output_dir=tmp_path / "merged")
    assert "PeftModel" not in assert_is_edited_and_says(tmp_path / "merged", "transformers", "standard transformers")
    command(export, run=folder / "checkpoint-1", format="adapter", output_dir=tmp_path / "adapter")
    assert_is_edited_and_says(tmp_path / "adapter", "peft", "| Steps | 1 |")

    train(sft, max_steps=1, overwrite=True, **flags)
    assert_is_edited_and_says(folder, "peft", "| Steps | 1 |")


@pytest.mark.parametrize("number", [1, 2])
def test_a_stored_card_keeps_its_edits_and_loses_what_it_quoted(tmp_path, number):
    with tarfile.open(Path(__file__).parents[1] / f"stored/format-{number}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = (tmp_path / "finished").rename(tmp_path / "renamed")
    path = folder / "README.md"
    text = path.read_text().replace("- **Few", "- **In the data.** 1 row dropped: 'a cell'.\n- **Few")
    path.write_text(text.replace("| chats.jsonl |", "| My Files/chats.jsonl |"))
    assert not card.is_edited(folder) and records.read_run(folder)

    edit(folder)
    card.write(folder)
    text = assert_is_edited_and_says(folder, "peft", "# renamed\n", "| Source | chats.jsonl |")
    assert "a cell" not in text and "My Files" not in text


OLD = "# run\n\n## Results\n\n| | |\n|---|---|\n| Steps | 1 |\n| Source | a.csv |\n"
NEW = "# run\n\nMerged.\n\n## Results\n\n| | |\n|---|---|\n| Steps | 2 |\n| Best | 2 |\n| Source | b.csv |\n"


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        (OLD, NEW),
        ("All my own words.\n", "All my own words.\n"),
        (OLD.replace("| Source | a.csv |\n", ""), NEW.replace("| Source | b.csv |\n", "")),
        (OLD.replace("a.csv", "our tickets"), NEW.replace("b.csv", "our tickets")),
        (OLD + "| Licence | MIT |", NEW + "| Licence | MIT |\n"),
        ("# run\n", "# run\n\nMerged.\n"),
    ],
)
def test_what_the_user_changed_or_removed_stays_so(edited, expected):
    assert carry_over(OLD, edited, NEW) == expected
