"""Gets the tokenized rows of some sources, from the cache if they are there, and refuses rows that cannot train."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from fa2_recipes.config.data import DataConfig
from fa2_recipes.data import cache, cache_folder, summary
from fa2_recipes.data.build import TOO_LONG, Builder
from fa2_recipes.data.images.gallery import Gallery
from fa2_recipes.data.layouts import labels
from fa2_recipes.data.layouts.columns import Columns
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.data.shapes.shape import Shape
from fa2_recipes.data.summary import Summary, rows
from fa2_recipes.errors import InputError
from fa2_recipes.lookup import adapter_files


def read(
    config: DataConfig, found: list[Source], shape: Shape[Any], columns: Columns, vocabulary: int, *, held_out: bool
) -> tuple[pa.Table, Summary, list[Gallery]]:
    """The kept rows of the sources in `found`, their summary, and the images of each source.

    `vocabulary` is the number of the model's embeddings, and `held_out` is true for the sources of --eval_data.
    """
    digests = [cache.digest(source, columns.used, shape.keeps_text) for source in found]
    store = partial(cache_folder.image_store, hashlib.sha256("".join(digests).encode()).hexdigest())
    galleries = [Gallery(source, config.image_root, store) for source in found]

    def holds(facts: cache.Facts) -> bool:
        is_here = facts["image_folders"] in (None, [str(one.folders or one.base) for one in galleries])
        return is_here and (facts["processor"] is None or facts["processor"] == shape.processing.key)

    def write(path: Path) -> cache.Facts:
        facts = Builder(found, galleries, columns, shape, config).write(path)
        if not held_out and any(about["layouts"] for about in facts["sources"]):
            columns.require_named()
        return facts

    settings = [
        type(shape).__name__,
        shape.max_length,
        shape.train_on,
        config.max_length,
        config.max_prompt_length,
        config.tool_schemas,
        config.columns,
        config.good_if,
        config.ignored_columns,
        config.skip_bad_rows,
        shape.reads_images,
    ]
    table, facts = cache.fetch(cache.key(shape.template.tokenizer, settings + digests), write, holds)
    record = summary.counts(found, facts)
    record["images"] = facts["images"] and facts["images"] | {"max_pixels": shape.processing.max_pixels}
    if record["images"]:
        store()  # Holds the folder for as long as the rows are in use.
    name = found[0].name + f" and {len(found) - 1} more" * (len(found) > 1)
    if not record["read"] and any("of_other_splits" in source for source in record["sources"]):
        cause = f"The column `split` of {name} marks no row for {'evaluation' if held_out else 'training'}."
        raise InputError(cause, f"Name a value of that column with {found[0].split.flag}.")
    if not record["read"]:
        raise InputError(f"{name} is empty: it has no rows.", "Check that this is the right file.")
    for key, value in columns.good_if.items() if not held_out else ():
        if key not in facts["ruled"] and value != labels.ANY:
            raise InputError(f"No answer is marked with --good_if {key}={value}.", "Check the name and the value.")
    if not len(table) or (2 * record["kept"] < record["read"] and not config.allow_most_dropped):
        reasons = "".join(f"\n  {line}" for line in summary.dropped_lines(record))
        fix = "Raise --max_length" if "--max_length" in reasons else "Mend the rows"
        fix = "Raise --max_prompt_length" if "--max_prompt_length" in reasons else fix
        fix = "Take a model with more positions, or cut the rows with --max_length" if TOO_LONG in reasons else fix
        fix += ", or lower --max_pixels" * bool(facts["processor"] and not fix.startswith("Mend"))
        fix += ", or add --allow_most_dropped to go on with the rest." if len(table) else "."
        amount = f"Over half of the {rows(record['read'])}" if len(table) else "All rows"
        raise InputError(f"{amount} of {name} are dropped:{reasons}", fix)
    # Only then are the adapter's weights fetched, which may hold more rows.
    if facts["top_id"] >= vocabulary and facts["top_id"] >= adapter_files.token_rows(config.adapter):
        token = shape.template.tokenizer.convert_ids_to_tokens(facts["top_id"])
        cause = f"The rows use the token {token} (id {facts['top_id']}), and the model has {vocabulary:,} embeddings."
        raise InputError(cause, "Use the model's own tokenizer and template, or resize its embeddings first.")
    unmet = shape.template.tokenizer.convert_ids_to_tokens(facts["unmet_ids"])
    record["unmet_tokens"] = [token for token in unmet if token in config.special_tokens and not held_out]
    return table, record, galleries
