"""Renders a page. Jinja escapes all text, and the page's Content-Security-Policy forbids scripts and requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from rich.table import Table

from lmbase.errors import InputError
from lmbase.runs import make_room, replacing
from trimtab.report.charts import Chart
from trimtab.terminal import inert
from trimtab.version import __version__

_MARK, _LONGEST_TEXT = '<meta name="generator" content="Trimtab', 4000


class Tile(NamedTuple):
    label: str
    value: str
    note: str = ""


class Sample(NamedTuple):
    """A text, such as a prompt, above several texts side by side, each with a heading."""

    text: str
    sides: Sequence[tuple[str, str | Sequence[tuple[str, bool]]]]  # A text may be in pieces, some highlighted.
    heading: str = ""
    per_line: int = 0  # how many sides go on one line; with 0, as many as fit


class Revision(NamedTuple):
    heading: str
    is_kept: bool  # given by the user or chosen by the search; the others are collapsed
    changes: Sequence[tuple[str, str]]  # `same`, `added` or `removed`, and the words
    reason: str = ""


@dataclass
class ReportSection:
    title: str
    notes: Sequence[str] = ()
    charts: Sequence[Chart | None] = ()
    tables: Sequence[Table] = ()
    samples: Sequence[Sample] = ()
    revisions: Sequence[Revision] = ()
    listings: dict[str, str] = field(default_factory=dict)  # by title; collapsed, unless the title is empty

    def __bool__(self) -> bool:
        return any((*self.charts, self.tables, self.samples, self.revisions, self.listings))


class ReportBody(NamedTuple):
    tiles: list[Tile]
    verdicts: Sequence[str]
    sections: list[ReportSection]


def page(
    title: str, subtitle: str, tiles: Sequence[Tile], verdicts: Sequence[str], sections: Sequence[ReportSection]
) -> str:
    content = {"tiles": tiles, "verdicts": verdicts, "sections": list(filter(None, sections))}
    return _template().render(title=title, subtitle=subtitle, version=__version__, **content)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: inert(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"rows": _rows, "shortened": _shortened}
    return environment.get_template("page.html.jinja")


def _rows(table: Table) -> list[tuple[Any, ...]]:
    return list(zip(*(map(str, column.cells) for column in table.columns), strict=True))


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} […] {text[-half:]}"


def check_free(path: Path | None) -> None:
    """`--html` may overwrite a page that Trimtab wrote, but no other file."""
    if path is None:
        return
    if path.suffix.lower() != ".html":
        raise InputError(f"--html is {path}, but the name must end in .html.")
    if path.exists() and (path.is_dir() or _MARK.encode() not in path.read_bytes()):
        raise InputError(f"{path} exists, and Trimtab did not write it. Name a new file.")


def save(path: Path, text: str) -> None:
    make_room(path)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
