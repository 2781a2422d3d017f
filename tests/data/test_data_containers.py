import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import answers, exchanges, jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.readers.decode import TextFile
from fa2_recipes.data.readers.reader import Reader
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.rows import MAX_CHARACTERS
from fa2_recipes.data.shapes.chats import Chats

PAIRS = [("Où est le café ?", "Près de l'église; à gauche."), ('Say "hi", twice', "hi\nhi"), ("Code?", "007")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]


def table(separator=",", header=("question", "answer"), rows=PAIRS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **options).writerows([header, *rows])
    return text.getvalue()


SPELLINGS = {
    "lines.jsonl": jsonl(ROWS),
    "lines.json": jsonl(ROWS),
    "lines.txt": jsonl(ROWS),
    "no-suffix": jsonl(ROWS),
    "bom-crlf-blank.jsonl": "\ufeff" + jsonl(ROWS).replace("\n", "\r\n\r\n"),
    "cr.jsonl": jsonl(ROWS).replace("\n", "\r"),
    "joined-boms.jsonl": "".join("\ufeff" + jsonl([row]) for row in ROWS),
    "commas.jsonl": jsonl(ROWS).replace("}\n", "},\n"),
    "fenced.jsonl": f"```jsonl\n{jsonl(ROWS)}```\n",
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=1)}\n```",
    "fenced.txt": f"```json\n{json.dumps(ROWS)}\n```",
    "fenced.csv": f"```csv\n{table()}```\n",
    "tildes.jsonl": f"~~~json\n{jsonl(ROWS)}~~~\n",
    "comments.jsonl": "# Asked in May\n" + jsonl(ROWS).replace("}\n", "} // checked\n/* next,\tplease */\n"),
    "comments.json": "// Asked in May\n" + json.dumps(ROWS, indent=1).replace('",\n', '", # checked\n'),
    "comments.csv": "# Asked in May, by us\n" + table(),
    "inner-commas.jsonl": jsonl(ROWS).replace("}\n", ",},\n"),
    "inner-commas.json": json.dumps(ROWS, indent=1).replace('"\n }', '",\n }').replace("}\n]", "},\n]"),
    "no-break.jsonl": jsonl(ROWS).replace('": ', '":\xa0'),
    "no-break.csv": table(header=("question\xa0", "\xa0answer")),
    "no-newlines.jsonl": "".join(map(json.dumps, ROWS)),
    "dos.jsonl": jsonl(ROWS) + "\x1a",
    "packed-unnamed.jsonl": gzip.compress(jsonl(ROWS).encode()),
    "by-column.jsonl": json.dumps(pd.DataFrame(ROWS).to_dict("list")) + "\n",
    "pandas-table.json": pd.DataFrame(ROWS).to_json(orient="table"),
    "bom.csv": table().encode("utf-8-sig"),
    "mac.csv": table().replace("\r\n", "\r").encode("mac-roman"),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=1),
    "row-a-line.json": "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]",
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "by": [{"name": "x"}], "result": {"rows": ROWS}}),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "by-id.json": json.dumps({f"q{at}": row for at, row in enumerate(ROWS)}, indent=1),
    "by-column.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    "pandas.json": pd.DataFrame(ROWS).to_json(),
    **{f"{name}.jsonl": jsonl(ROWS).encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    "packed.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "packed.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
    "packed.csv.xz": lzma.compress(table().encode()),
    "plain.csv": table(),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "bars.csv": table("|"),
    "excel.txt": table("\t").encode("utf-16"),
    "european.csv": ("sep=;\r\n" + table(";")).encode("cp1252"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "header-case.csv": table(header=(" Question ", "ANSWER")),
    "titles.csv": 'Answers, as of May\n,\n"Exported",\n' + table() + ",\n\n,\n",
    "index.csv": pd.DataFrame(ROWS).to_csv(),
    "spare-columns.csv": table(header=("question", "answer", ""), rows=[(*pair, "") for pair in PAIRS]),
    "joined.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_rows(prepare, name):
    assert exchanges(prepare(SPELLINGS[name], name)) == PAIRS


def test_tables_and_saved_data_sets(prepare, refusal):
    pq.write_table(pa.Table.from_pylist(ROWS), "rows.parquet")
    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk("one")
    datasets.DatasetDict(train=rows, test=rows.select([2])).save_to_disk("two")
    for name in ("rows.parquet", "one", "two", "one/*.arrow"):
        assert exchanges(prepare(name=name)) == PAIRS
    assert exchanges(prepare(name="two", dataset_split="test")) == PAIRS[2:]
    both = prepare(name="two", eval_split="test")
    assert (len(both.train), both.summary["eval_data"]["sources"][0]["name"]) == (3, "two (test)")
    assert "train, test" in refusal(name="two", dataset_split="dev")
    assert "no splits" in refusal(name="rows.parquet", eval_split="test")


def test_a_data_set_repository_with_configurations(prepare, refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    Path("repo").mkdir()
    Path("repo/a.jsonl").write_text(jsonl(ROWS[:1]), encoding="utf-8")
    Path("repo/b.jsonl").write_text(jsonl(ROWS[1:]), encoding="utf-8")
    configurations = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in "ab"]
    Path("repo/README.md").write_text(f"---\nconfigs: {json.dumps(configurations)}\n---\n")
    assert exchanges(prepare(name="repo", dataset_config="b")) == PAIRS[1:]
    assert "--dataset_config" in refusal(name="repo", dataset_config="c")


def test_folders_globs_and_several_sources(prepare, refusal):
    Path("set/deep").mkdir(parents=True)
    Path("set/a.jsonl").write_text(jsonl(ROWS[:1]), encoding="utf-8")
    Path("set/deep/b.csv").write_bytes(table(rows=PAIRS[1:]).encode())
    Path("set/README.txt").write_text("About these rows.")
    Path("set/.hidden.jsonl").write_text("{")
    for names in (("set",), ("set/*.jsonl", "set/**/*.csv"), ("set/a.jsonl", "set")):
        prepared = prepare(data=names)
        assert exchanges(prepared) == PAIRS
    assert prepared.where(prepared.kept[2]) == "set/deep/b.csv line 4"
    Path("set/test.jsonl").write_text(jsonl(ROWS[:1]), encoding="utf-8")
    assert "looks held out" in refusal(name="set")


def test_a_folder_does_not_train_on_its_test_file(prepare):
    Path("set").mkdir()
    Path("set/train-00.jsonl").write_text(jsonl(ROWS[:2]), encoding="utf-8")
    Path("set/test-00.jsonl").write_text(jsonl(ROWS[2:]), encoding="utf-8")
    prepared = prepare(name="set", eval_data=("set",))
    assert (exchanges(prepared), len(prepared.eval)) == (PAIRS[:2], 1)


def test_cells_stay_the_text_that_was_typed(prepare):
    typed = ["NA", "None", "null", "007", "1.50", "1e3", "TRUE", "2024-01-05", " padded "]
    assert answers(prepare(table(rows=[("q", cell) for cell in typed]), "a.csv")) == [[cell] for cell in typed]
    numbers = ["42", "1.50", "1e3", "true", "0"]
    assert answers(prepare("".join(f'{{"question": "q", "answer": {n}}}\n' for n in numbers))) == [[n] for n in numbers]
    pq.write_table(pa.table({"question": ["q"], "answer": pa.array([0.1], pa.float32())}), "a.parquet")
    assert answers(prepare(name="a.parquet")) == [["0.1"]]


def test_quotes_in_unquoted_tsv_and_spaces_after_commas(prepare):
    assert exchanges(prepare('question\tanswer\n"Hi" means?\t"Hello"\n', "a.tsv")) == [('"Hi" means?', '"Hello"')]
    assert exchanges(prepare('question, answer\nHi, "Yes, hello"\n', "a.csv")) == [("Hi", "Yes, hello")]


@pytest.mark.parametrize(
    ("encoding", "pair"),
    [
        ("cp1251", ("Где находится ближайшая станция?", "Она находится недалеко, через дорогу.")),
        ("shift_jis", ("駅はどこにありますか", "この道をまっすぐ行ってください。")),
        ("cp1250", ("Gdzie jest najbliższy sklep spożywczy?", "Proszę iść prosto, a później skręcić w lewo.")),
    ],
)
def test_a_guessed_encoding_is_announced(prepare, encoding, pair):
    prepared = prepare(table(rows=[pair]).encode(encoding), "a.csv")
    assert exchanges(prepared) == [pair]
    assert "not UTF-8" in prepared.summary["warnings"][0]


def test_encoding_overrules_the_guess(prepare, refusal):
    prepared = prepare(table().encode("cp850"), "a.csv", encoding="cp850")
    assert (exchanges(prepared), prepared.summary["warnings"]) == (PAIRS, [])
    assert "--encoding" in refusal(name="a.csv", encoding="utf-8")
    assert "--encoding" in refusal(name="a.csv", encoding="utf-16")
    assert "unknown" in refusal(name="a.csv", encoding="ansi-ish")


@pytest.mark.parametrize(
    "text",
    [
        "é",
        '<meta charset="windows-1252"> café',
        "# -*- coding: cp1252 -*-\ncafé",
        "\x1b[31mred\x1b[0m é",
        "+AGEAYg- ~{abcd~}",
        *("x" * shift + "日本語" * 120_000 for shift in range(3)),
        "x" * 1_100_000 + "é",
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_utf8_is_never_taken_for_another_encoding(text):
    assert [row.value["answer"] for row in read_back("a.csv", table(rows=[("Q", text)]))] == [text]


def test_parquet_reads_only_the_columns_in_use(prepare):
    pq.write_table(pa.Table.from_pylist([row | {"scan": "x" * 100} for row in ROWS]), "a.parquet")
    scan = pq.read_metadata("a.parquet").row_group(0).column(2)
    with Path("a.parquet").open("r+b") as file:
        file.seek(scan.dictionary_page_offset)
        file.write(b"\xff" * scan.total_compressed_size)
    prepared = prepare(name="a.parquet")
    assert (exchanges(prepared), prepared.summary["sources"][0]["unused_columns"]) == (PAIRS, ["scan"])


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_table_by_column_may_be_longer_than_a_row(name):
    columns = {"question": ["q" * 100_000] * 170, "answer": ["a"] * 170}
    assert len(read_back(name, json.dumps(columns) + "\n")) == 170


def test_one_damaged_byte_breaks_only_its_row(prepare, refusal):
    content = jsonl(ROWS).encode() + b'{"question": "caf\xe9", "answer": "x"}\n'
    assert "line 4: 'question' holds a damaged character" in refusal(content)
    assert exchanges(prepare(content, skip_bad_rows=True)) == PAIRS


def test_an_encoding_may_show_only_after_the_first_mebibyte():
    rows = [("Q", "x" * 1000)] * 1100 + [("Wie groß ist es?", "Größe fünf, schön für die Tür.")]
    Path("a.csv").write_bytes(table(rows=rows).encode("cp1252"))
    assert list(TextFile(Path("a.csv"), None).lines())[-1].strip().endswith('Größe fünf, schön für die Tür."')


def test_a_fence_on_the_line_of_a_row_loses_no_row(prepare):
    assert exchanges(prepare(f"```json {jsonl(ROWS).strip()}```")) == PAIRS


def test_the_rule_of_a_markdown_table_is_not_trained(refusal):
    assert "Markdown" in refusal("| question | answer |\n|:---|---|\n| Hi | Hello |\n", "a.md")


def test_plain_text_is_read_by_paragraph_or_by_line(prepare):
    assert answers(prepare("xOne\ntwo.\n\n\nxThree.\n", "a.txt")) == [["One\ntwo."], ["Three."]]
    assert answers(prepare("xOne, two.\nxThree.", "a.txt")) == [["One, two."], ["Three."]]


def test_a_single_row_is_not_taken_for_a_wrapper(prepare):
    assert exchanges(prepare([ROWS[0] | {"sources": [{"text": "a source"}]}])) == PAIRS[:1]
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    for name in ("a.jsonl", "a.json"):
        for row in (
            {"messages": chat, "examples": ROWS},
            {"conversation": [{"human": "Q", "assistant": "A"}]},
            {"prompt": chat[:1], "completion": chat[1:]},
            {"contents": [{"role": turn["role"], "parts": [{"text": turn["content"]}]} for turn in chat]},
        ):
            assert exchanges(prepare([row], name)) == [("Q", "A")]


def test_rows_are_placed_by_line_or_else_counted(prepare):
    pretty, tight = prepare(json.dumps(ROWS, indent=1), "a.json"), prepare(json.dumps(ROWS), "b.json")
    assert (pretty.where(pretty.kept[1]), tight.where(tight.kept[1])) == ("a.json line 6", "b.json row 2")


FAULTS = {
    "cut.jsonl": (jsonl(ROWS) + '{"question": "a', "cut.jsonl line 4: this is not valid JSON"),
    "first.jsonl": ("{'question': 'a'}\n" + jsonl(ROWS), "first.jsonl line 1: this is not valid JSON"),
    "twice.jsonl": (jsonl(ROWS) + '{"question": "a", "answer": "b", "answer": "c"}', "line 4: the key 'answer'"),
    "scalar.jsonl": (jsonl([*ROWS, 5]), "line 4: the row is not an object"),
    "half.jsonl": ('{"question": "a \\ud83d", "answer": "b"}', "damaged character"),
    "comma.json": ('[\n{"question": "a", "answer": "b"}\n{"question": "c"}\n]', "comma.json line 3"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-30], "not valid JSON"),
    "empty.jsonl": ("\n", "empty.jsonl is empty"),
    "empty.json": ("[]", "empty.json is empty"),
    "header.csv": ("question,answer\n", "header.csv is empty"),
    "long.csv": ("question,answer\nHi, you,Hello\n", "long.csv line 2: the row has 3 cells"),
    "short.csv": ("question,answer\na,b\nc\n", "short.csv line 3: the row has 1 cell,"),
    "open.csv": ('question,answer\na,"b\nc,d\n', "quote in the row on line 2"),
    "twice.csv": ("question,answer,answer\na,b,c\n", "'answer' twice"),
    "book.xlsx": (b"PK\x03\x04....", "Excel"),
    "noise.jsonl": (bytes(range(256)) * 4, "binary"),
    "cut.jsonl.gz": (gzip.compress(jsonl(ROWS).encode())[:-12], "Cannot read cut.jsonl.gz"),
    "cut.parquet": (b"PAR1\x15\x00\x00", "Cannot read cut.parquet"),
    "deep.jsonl": ('{"messages": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested deeper"),
    "tools.jsonl": ('{"prompt": "a", "answer": "b", "tools": [' + '{"a": ' * 70 + "1" + "}" * 70 + "]}", "nested"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_place(refusal, name):
    content, expected = FAULTS[name]
    assert expected in refusal(content, name)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "%s"}'),
        ("a.json", '[{"text": "%s"}]'),
        ("a.csv", "text\n%s"),
        ("a.txt", "%s"),
    ],
)
def test_a_row_over_the_limit_is_refused(refusal, name, form):
    assert "longer than the limit" in refusal(form % ("a" * (MAX_CHARACTERS + 1)), name)


def test_a_missing_file_gets_a_suggestion(refusal):
    Path("chats.jsonl").touch()
    assert "Did you mean chats.jsonl?" in refusal(name="chat.jsonl")
    assert "No file matches" in refusal(name="*.csv")
    Path("bare").mkdir()
    assert "no data files" in refusal(name="bare")


def read_back(name, content):
    Path(name).write_bytes(content.encode())
    return list(Reader(Source(name, Path(name)), Columns(Chats.wanted, ()).known, bool))


CELLS = st.text(
    st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n\t",;', exclude_characters="\ufeff")
)


@settings(max_examples=60)
@given(st.lists(st.tuples(CELLS.map("q{}".format), CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_cells_survive_csv_and_json(pairs, separator):
    rows = [{"question": question, "answer": answer} for question, answer in pairs]
    for name, content in (
        ("a.csv", table(separator, rows=pairs)),
        ("a.jsonl", jsonl(rows)),
        ("a.json", json.dumps(rows)),
    ):
        assert [row.value for row in read_back(name, content)] == rows


def test_a_document_larger_than_the_buffer_keeps_its_rows_and_lines():
    rows = [{"question": "é" * (at % 97), "answer": at * 1001} for at in range(6000)]
    read = read_back("a.json", json.dumps({"data": rows}, indent=1))
    assert [(row.number, row.value) for row in read] == [(3 + 4 * at, row) for at, row in enumerate(rows)]
