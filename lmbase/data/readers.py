"""Files and hub data sets, read as records that know their line.

Text formats do not pass through Arrow, which would retype `007` and give every tool the parameters of
every other.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from lmbase.data.config import HubData
from lmbase.errors import InputError, first_line, suggest

MAX_ROW_CHARACTERS = 4_000_000
MAX_TITLE_ROWS = 10


class Record(NamedTuple):
    line: int  # Where the row starts, from 1. Parquet files and hub data sets count rows.
    fields: Any


def read(source: str | HubData, limit: int | None = None) -> list[Record]:
    """The first `limit` rows of a source. Blank rows are not rows."""
    if rows := list(islice(stream(source), limit)):
        return rows
    raise InputError(f"{name_of(source)} has no rows. Add some, or name another file.")


def stream(source: str | HubData) -> Iterator[Record]:
    return _hub(source) if isinstance(source, HubData) else _file(Path(source))


def name_of(source: str | HubData) -> str:
    return f"{source.dataset} ({source.split})" if isinstance(source, HubData) else source


def _file(path: Path) -> Iterator[Record]:
    if not path.exists():
        beside = [entry.name for entry in path.parent.glob("*")]
        raise InputError(f"The data file {path} does not exist.{suggest(path.name, beside)}")
    if path.is_dir() or path.suffix.lower() not in READERS:
        raise InputError(f"{path} is not a file that Trimtab reads. Give one of: {', '.join(READERS)}.")
    try:
        yield from READERS[path.suffix.lower()](path)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or first_line(error)}.") from error


def _too_long(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: the row is over {MAX_ROW_CHARACTERS:,} characters. Split it.")


def _broken_json(path: Path, line: int, error: ValueError | RecursionError) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    else:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else first_line(error)
    return InputError(f"{path}, line {line}: not valid JSON ({problem}). Mend or remove that row.")


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise _too_long(path, number)
        yield line


def _jsonl(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(_lines(file, path), 1):
            if line.strip() == "[":
                raise InputError(f"{path} holds a JSON array, not one row a line. Rename it to end in .json.")
            if line.strip():
                try:
                    yield Record(number, json.loads(line.rstrip()))
                except (ValueError, RecursionError) as error:
                    raise _broken_json(path, number, error) from error


def _json(path: Path) -> Iterator[Record]:
    """An array of rows, or one row after another, which is what `Dataset.to_json` writes."""
    text = path.read_text(encoding="utf-8-sig").rstrip()
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    start, stop = 0, len(text)
    if opening := re.match(r"\s*\[", text):
        if not text.endswith("]"):
            last = text.count("\n") + 1
            raise InputError(f"{path}, line {last}: the array does not end in `]`. Is the file cut short?")
        start, stop = opening.end(), stop - 1
    line, counted = 1, 0
    while (skipped := gap.match(text, start)) and (start := skipped.end()) < stop:
        line, counted = line + text.count("\n", counted, start), start
        try:
            fields, start = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _broken_json(path, getattr(error, "lineno", line), error) from error
        if start - counted > MAX_ROW_CHARACTERS:
            raise _too_long(path, line)
        yield Record(line, fields)


def _csv(path: Path) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = _lines(file, path)
        skipped, delimiter, header = _csv_header(lines, path)
        # A space that starts a cell is text, unless the header too is typed as `prompt, completion`.
        spaced = all(name.startswith(" ") for name in header[1:])
        header = [name.strip().strip('"') for name in header]
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        line = skipped + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(header)} column names")
                if any(cell.strip() for cell in cells):
                    texts = (cell.replace("\r\n", "\n") for cell in cells)
                    yield Record(line, {name: text for name, text in zip(header, texts, strict=False) if name})
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: not valid CSV ({error}). Put a cell that holds {delimiter!r}, a quote "
                "or a line break in double quotes, and double the quotes inside it."
            ) from error


def _csv_header(lines: Iterator[str], path: Path) -> tuple[int, str, list[str]]:
    """Reads up to the header and returns its line, its delimiter and its names.

    A line with one cell is a title, unless it names the only column that a judged task needs.
    """
    for number, line in enumerate(islice(lines, MAX_TITLE_ROWS + 1), 1):
        splits = {mark: next(csv.reader([line], delimiter=mark), []) for mark in ",;\t|"}
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        header = splits[delimiter]
        names = [name.strip().lower() for name in header if name.strip()]
        if len(names) >= 2 or names in (["input"], ["question"], ["prompt"], ["text"]):
            if len(set(names)) < len(names):
                raise InputError(f"{path}, line {number}: two columns have the same name. Rename one.")
            return number, delimiter, header
    raise InputError(f"{path} has no header. Start it with the column names, such as `prompt,completion`.")


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            yield from (Record(number, row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}") from error


def _hub(source: HubData) -> Iterator[Record]:
    from datasets import load_dataset
    from datasets.exceptions import DatasetsError

    try:
        rows = load_dataset(source.dataset, source.config, split=source.split, revision=source.revision)
    except (OSError, ValueError, RuntimeError, DatasetsError) as error:
        raise InputError(f"The hub data set {name_of(source)} did not load: {first_line(error)}") from error
    yield from (Record(number, row) for number, row in enumerate(rows, 1))


READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".csv": _csv,
    ".parquet": _parquet,
}
