"""The warnings of the check, from its table of sources and from what the tokenize stage has counted."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from training.data.batches.shards import read_summary
from training.errors import UserError
from training.settings.resolved import DataSpec

MANY_EPOCHS = 4
_COUNTED = {
    "unprinted_answers": "the chat template drops the text beside a tool call in {unprinted_answers:,} turns",
    "unprinted_tools": "{unprinted_tools:,} conversations have tools, and the chat template prints none",
    "unread_tools": "{unread_tools:,} records have a field `tools` that is no list of JSON schemas, and is not read",
}


def require_all_read(name: str, spec: DataSpec) -> None:
    """Refuses a source of which only the user can say how it is meant."""
    counts, source = _counts(spec.sources[name].entries), spec.settings.sources[name]
    if counts["dropped_thoughts"] and source.split_turns is not False:
        raise UserError(
            f"data.sources.{name}: the chat template has no place for the reasoning of {counts['dropped_thoughts']:,} "
            f"assistant turns ({counts['dropped_thought_bytes']:,} bytes). Give the source a `chat_template` that has, "
            "or set `split_turns: false` to train without it"
        )
    if counts.get("with_named_tools") == 0:
        raise UserError(f"data.sources.{name}.tools: no record has the field that it names")
    if counts["messages_as_text"] and not source.as_is:
        raise UserError(
            f"data.sources.{name}: {counts['messages_as_text']:,} completions look like messages written as JSON. "
            "Store them as lists, or join them into one field for `messages`. To learn that text, set `as_is: true`"
        )
    if counts.get("rows_with_eos") == 0 and not source.as_is:
        raise UserError(
            f"data.sources.{name}: no row of `input_ids` holds the tokenizer's EOS, so the model would not learn to "
            "stop. Add it, check that they are of this tokenizer, or set `as_is: true`"
        )
    if counts["markers"] and source.separator is None:
        raise UserError(
            f"data.sources.{name}.separator: the text spells out the tokenizer's end of text "
            f"{counts['markers']:,} times. Set it to that spelling if it stands between documents, or else to false"
        )


def data_warnings(spec: DataSpec, rows: list[dict[str, Any]]) -> Iterator[str]:
    for prefix in spec.settings.repeated_prefixes:
        yield f"data.mixture lists {prefix} twice or more; its weights are added up"
    for name in dict.fromkeys(row["source"] for row in rows):
        counts = _counts(spec.sources[name].entries)
        yield from (f"{name}: {remark.format_map(counts)}" for key, remark in _COUNTED.items() if counts[key])
    for row in rows:
        name, role = row["source"], row["role"]
        seen = max(row["also_in_training"] or 0, row["nearly_in_training"] or 0)
        if seen and not row.get("set_aside"):
            yield (
                f"{seen:,} of the {row['documents']:,} {role} documents of {name} occur in the training data, or "
                f"nearly. Too few are left to measure on, so the {role} loss shows what is known by heart"
            )
        if row["bad_records"]:
            yield f"{name}: {row['bad_records']:,} bad records were skipped"
        if row["truncated"]:
            yield f"{name}: {row['truncated']:,} {role} documents are longer than data.sequence_length and are cut"
        if row["epochs"] == 0:
            yield f"{name}: its share is so small that the run takes no sample from it"
        if (row["epochs"] or 0) > MANY_EPOCHS:
            yield f"{name}: the run goes through it {row['epochs']:.1f} times"


def _counts(entries: list[str]) -> Counter[str]:
    counts = Counter[str]()
    for entry in entries:
        counts.update({key: value for key, value in read_summary(entry).items() if isinstance(value, int)})
    return counts
