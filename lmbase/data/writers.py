"""A data file again, with only some of its rows. What is kept is copied, not converted."""

import json
from collections.abc import Container, Iterator, Sequence
from itertools import compress
from pathlib import Path

from lmbase.data.config import HubData
from lmbase.data.readers import Record, read
from lmbase.errors import InputError
from lmbase.runs import replacing


def suffix_of(source: str | HubData) -> str:
    return ".jsonl" if isinstance(source, HubData) else Path(source).suffix.lower()


def copy_rows(source: str | HubData, numbers: Container[int], to: Path, *, drop: bool) -> tuple[int, int]:
    """Copies the rows of these numbers, from 0, or all others. Returns how many it wrote, and of how many."""
    if to.exists():
        raise InputError(f"{to} exists. Name a new file.")
    if to.suffix.lower() != suffix_of(source):
        raise InputError(f"The rows keep their format, so {to.name} should end in {suffix_of(source)}.")
    records = read(source)
    kept = [(number in numbers) != drop for number in range(len(records))]
    to.parent.mkdir(parents=True, exist_ok=True)
    with replacing(to) as partial:
        if suffix_of(source) == ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.parquet.read_table(source).filter(kept), partial)
        else:
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.writelines(_text(source, records, kept))
    return sum(kept), len(kept)


def _text(source: str | HubData, records: Sequence[Record], kept: list[bool]) -> Iterator[str]:
    rows = (json.dumps(record.fields, ensure_ascii=False, default=str) for record in compress(records, kept))
    if isinstance(source, HubData):
        yield from (row + "\n" for row in rows)
    elif suffix_of(source) == ".json":
        yield "[\n" + ",\n".join(rows) + "\n]\n"
    else:
        starts, is_kept = {record.line: keep for record, keep in zip(records, kept, strict=True)}, True
        with Path(source).open(encoding="utf-8", newline="") as file:
            # A line belongs to the last row that started; those before the first are the header.
            yield from (line for at, line in enumerate(file, 1) if (is_kept := starts.get(at, is_kept)))
