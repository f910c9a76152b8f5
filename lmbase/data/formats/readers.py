"""Reads one file, and yields each row's line number and fields.

Text formats do not pass through Arrow, which would turn `007` into a number and give every tool the parameters of
every other tool.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any, TextIO

from lmbase.data.formats import arrow, sheets
from lmbase.data.records import MAX_ROW_CHARACTERS, Rows, too_long
from lmbase.errors import InputError, first_line

MAX_ARRAY_CHARACTERS = 1_000_000_000
BINARY, PROSE = (".parquet", ".xlsx", ".arrow"), (".txt", ".md")
_BLOCK = 2**20  # characters


def _zstandard(path: Path, mode: str) -> Any:
    import pyarrow

    return (pyarrow.input_stream if mode == "rb" else pyarrow.output_stream)(path, "zstd")


_COMPRESSIONS: dict[str, Callable[[Path, str], Any]] = {".gz": gzip.open, ".zst": _zstandard, ".zstd": _zstandard}


def suffix_of(path: Path) -> str:
    """The file's format suffix, ignoring that of its compression."""
    return (path.with_suffix("") if is_zipped(path) else path).suffix.lower()


def is_zipped(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSIONS


def reader_of(path: Path) -> Callable[[Path], Rows] | None:
    return None if is_zipped(path) and suffix_of(path) in BINARY else READERS.get(suffix_of(path))


def open_bytes(path: Path, mode: str, named: Path | None = None) -> IO[bytes]:
    """The compression is that of the path's suffix, or of `named` if the path is a temporary one."""
    file: IO[bytes] = _COMPRESSIONS.get((named or path).suffix.lower(), open)(path, mode)
    return file


def open_text(path: Path, encoding: str = "utf-8-sig", newline: str | None = None) -> TextIO:
    return io.TextIOWrapper(open_bytes(path, "rb"), encoding, newline=newline)


def _whole(path: Path, most: int) -> str:
    """The text, or a little more than `most` characters of it. One read of that size would reserve the memory."""
    with open_text(path) as file:
        blocks = zip(range(most // _BLOCK + 1), iter(partial(file.read, _BLOCK), ""), strict=False)
        return "".join(block for _, block in blocks)


def read_file(path: Path, sample_by: str | None = None) -> Rows:
    """`sample_by` says what a row of plain text is."""
    if not (reader := reader_of(path)):
        types = ", ".join(READERS)
        raise InputError(f"{path} has an unsupported type. Use one of: {types}, or text in .gz or .zst.")
    if sample_by and suffix_of(path) not in PROSE:
        raise InputError(f"`sample_by` has no effect on {path}, because it is for .txt and .md files. Remove it.")
    if sample_by:
        reader = {"line": _text_lines, "paragraph": _paragraphs, "document": _document}[sample_by]
    yield from _explained(reader, path)


def read_document(path: Path) -> str:
    """The whole of a text file, whatever its suffix."""
    return "".join(row["text"] for _, row in _explained(_document, path))


def _explained(reader: Callable[[Path], Rows], path: Path) -> Rows:
    try:
        yield from reader(path)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a valid gzip file: {first_line(error)}.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or first_line(error)}.") from error


def _broken_json(path: Path, line: int, error: ValueError | RecursionError) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    else:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else first_line(error)
    return InputError(f"{path}, line {line}: not valid JSON ({problem}). Fix or remove that row.")


def _lines(path: Path, newline: str | None = None) -> Iterator[str]:
    with open_text(path, newline=newline) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_long(path, number)
            yield line


def _jsonl(path: Path) -> Rows:
    for number, line in enumerate(_lines(path), 1):
        if line.strip() == "[":
            raise InputError(f"{path} holds a JSON array, not one row per line. Rename it to end in .json.")
        if line.strip():
            try:
                yield number, json.loads(line.rstrip())
            except (ValueError, RecursionError) as error:
                raise _broken_json(path, number, error) from error


def _json(path: Path) -> Rows:
    """An array of rows, or one row after another, which is what `Dataset.to_json` writes."""
    text = _whole(path, MAX_ARRAY_CHARACTERS)
    if len(text) > MAX_ARRAY_CHARACTERS:
        raise InputError(f"{path} is over {MAX_ARRAY_CHARACTERS:,} characters. Save it as JSONL instead.")
    text, decoder, gap = text.rstrip(), json.JSONDecoder(), re.compile(r"[\s,]*")
    start, stop = 0, len(text)
    if opening := re.match(r"\s*\[", text):
        if not text.endswith("]"):
            last = text.count("\n") + 1
            raise InputError(f"{path}, line {last}: the array does not end in `]`. Is the file incomplete?")
        start, stop = opening.end(), stop - 1
    line, counted = 1, 0
    while (skipped := gap.match(text, start)) and (start := skipped.end()) < stop:
        line, counted = line + text.count("\n", counted, start), start
        try:
            fields, start = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _broken_json(path, getattr(error, "lineno", line), error) from error
        if start - counted > MAX_ROW_CHARACTERS:
            raise too_long(path, line)
        yield line, fields


def _delimited(path: Path) -> Rows:
    return sheets.delimited(partial(_lines, path, newline=""), path)


def _text_lines(path: Path) -> Rows:
    return ((number, {"text": line.rstrip("\n")}) for number, line in enumerate(_lines(path), 1) if line.strip())


def _paragraphs(path: Path) -> Rows:
    for has_text, lines in groupby(enumerate(_lines(path), 1), key=lambda line: bool(line[1].strip())):
        if has_text:
            first, text = next(lines)
            for _, line in lines:
                text += line
                if len(text) > MAX_ROW_CHARACTERS:
                    raise too_long(path, first)
            yield first, {"text": text.rstrip("\n")}


def _document(path: Path) -> Rows:
    text = _whole(path, MAX_ROW_CHARACTERS)
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_long(path, 1)
    if text.strip():
        yield 1, {"text": text.strip("\n")}


READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".xlsx": sheets.workbook,
    ".parquet": arrow.parquet,
    ".arrow": arrow.saved,
    ".txt": _text_lines,
    ".md": _document,
}
