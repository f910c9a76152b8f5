"""Reads files that have a header row: CSV, TSV and xlsx. Every cell is read as text."""

import csv
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, get_args
from zipfile import ZipFile

from lmbase.data.config import Column
from lmbase.data.layouts import PROMPT_FIELDS
from lmbase.data.records import MAX_ROW_CHARACTERS, Rows, field_key, too_long
from lmbase.errors import InputError, first_line

log = logging.getLogger(__name__)
MAX_TITLE_ROWS, MAX_WORKBOOK_BYTES = 10, 1_000_000_000
# What a file's only column may be called.
_ALONE = {"input", "text", *PROMPT_FIELDS}
_KNOWN = {*get_args(Column), "question", "answer", "response", "target"} - {"ignore"}
_QUOTED, _QUOTED_COMMA = re.compile(r'"[^"]*(""[^"]*)+"'), re.compile(r'"[^",]*,[^"]*"')


def _header(rows: Sequence[Sequence[str]], path: Path) -> int:
    """Finds the header below any titles: the first row with two known names, or else with any two names."""
    named = [[field_key(name) for name in row if name.strip()] for row in rows]
    possible = [at for at, names in enumerate(named) if len(names) >= 2 or _ALONE.intersection(names)]
    if not possible:
        raise InputError(
            f"{path} has no header. Start it with the column names, such as `prompt,completion`. A file with only "
            "one column needs a known name, such as `prompt` or `text`."
        )
    # A comma in a title has a space after it, unlike those of the names below it.
    is_title = len(possible) > 1 and _is_spaced(rows[possible[0]]) and not _is_spaced(rows[possible[1]])
    is_title = is_title and all(re.fullmatch(r"[^\W\d][\w -]{0,39}", name) for name in named[possible[1]])
    at = next((at for at in possible if len(_KNOWN.intersection(named[at])) >= 2), possible[is_title])
    if len(set(named[at])) < len(named[at]):
        raise InputError(f"{path}, line {at + 1}: two columns have the same name. Rename one.")
    return at


def _is_spaced(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _is_unquoted(lines: Iterator[str], width: int) -> bool:
    """Whether quotes in a TSV file are ordinary text. Most programs do not quote cells, but spreadsheets do."""
    wrapped = set[bool]()  # Excel also quotes each cell that has a comma, and leaves no other quote bare.
    for cells in (line.rstrip("\r\n").split("\t") for line in lines if line.strip()):
        if len(cells) != width or any(map(_QUOTED.fullmatch, cells)):
            return False
        wrapped.update(bool(_QUOTED_COMMA.fullmatch(cell)) for cell in cells if "," in cell or '"' in cell)
    return wrapped != {True}


def delimited(read_lines: Callable[[], Iterator[str]], path: Path) -> Rows:
    lines = read_lines()
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    opening = list(islice(lines, MAX_TITLE_ROWS + 1))
    marks = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    splits = [
        max(((mark, next(csv.reader([line], delimiter=mark), [])) for mark in marks), key=lambda s: len(s[1]))
        for line in opening
    ]
    skipped = _header([cells for _, cells in splits], path) + 1
    delimiter, header = splits[skipped - 1]
    # A space that starts a cell is text, unless the header too is typed as `prompt, completion`.
    spaced = _is_spaced(header)
    is_plain = delimiter == "\t" and '"' not in opening[skipped - 1]
    is_plain = is_plain and _is_unquoted(islice(read_lines(), skipped, None), len(header))
    header = [name.strip().strip('"') for name in header]
    reader = csv.reader(
        chain(opening[skipped:], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        skipinitialspace=spaced,
        strict=True,
    )
    line = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"the row has {len(cells)} cells, but the header has {len(header)}")
            if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
                raise too_long(path, line)
            if any(cell.strip() for cell in cells):
                texts = (cell.replace("\r\n", "\n") for cell in cells)
                yield line, {name: text for name, text in zip(header, texts, strict=False) if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: not valid CSV ({error}). Put a cell that holds {delimiter!r}, a quote "
            "or a line break in double quotes, and double the quotes inside it."
        ) from error


def workbook(path: Path) -> Rows:
    """Reads the visible sheet that looks most like data, since the first sheet may hold notes."""
    import openpyxl

    try:
        with ZipFile(path) as archive:
            is_too_large = sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES
        if is_too_large:
            raise InputError(f"{path} unpacks to over {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not know
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs state a wrong size.
            sheets = [s for s in book.worksheets if s.sheet_state == "visible" and any(map(any, s.values))]
            sheets.sort(key=_likeness, reverse=True)
            if len(sheets) > 1:
                log.warning(f"{path} has {len(sheets)} sheets, and only {sheets[0].title} is read")
            yield from _sheet(sheets[0], path) if sheets else ()
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib, the XML parser and openpyxl each fail in several ways.
        raise InputError(f"{path} is not a valid xlsx workbook: {first_line(error)}") from error


def _likeness(sheet: Any) -> tuple[bool, bool]:
    """Whether one of the sheet's first rows has two known column names, and whether one has any two names."""
    rows = [{field_key(str(value)) for value in row if value} for row in islice(sheet.values, MAX_TITLE_ROWS + 1)]
    return any(len(names & _KNOWN) >= 2 for names in rows), any(len(names) >= 2 for names in rows)


def _sheet(sheet: Any, path: Path) -> Rows:
    rows = (list(map(_shown, cells)) for cells in sheet.iter_rows())
    opening = list(islice(rows, MAX_TITLE_ROWS + 1))
    skipped = _header([list(map(str, row)) for row in opening], path) + 1
    header = [str(name).strip() for name in opening[skipped - 1]]
    for line, cells in enumerate(chain(opening[skipped:], rows), skipped + 1):
        if sum(len(str(cell)) for cell in cells) > MAX_ROW_CHARACTERS:
            raise too_long(path, line)
        if any(str(cell).strip() for cell in cells):
            padded = chain(cells, [""] * len(header))
            yield line, {name: cell for name, cell in zip(header, padded, strict=False) if name}


def _shown(cell: Any) -> Any:
    """The text that the sheet shows. A date or a price, whose format depends on the locale, is not converted."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return value
    if padded := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format):
        return f"{value:0{len(padded[0]) + (value < 0)}.{len(padded[1] or '')}f}"
    return f"{value:.15g}" if cell.number_format in ("General", "@") else float(value)
