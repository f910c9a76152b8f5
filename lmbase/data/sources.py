"""Reads a data source as records. A source is a file, a folder, a glob, a Hub dataset, or a list of these."""

import glob
import json
import logging
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lmbase.data.config import HubData, Source
from lmbase.data.formats.arrow import read_hub
from lmbase.data.formats.readers import PROSE, read_file, reader_of, suffix_of
from lmbase.data.records import Record
from lmbase.errors import InputError, suggest
from lmbase.runs import GENERATIONS, is_run

log = logging.getLogger(__name__)
_ABOUT = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?|~\$.*", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test|eval|dev|val|valid|validation|heldout)(?![a-z])", re.IGNORECASE)


class File(NamedTuple):
    name: str  # unique within the source; empty if the source is just this file
    location: Path | HubData
    part: int = 0  # its index in a list of sources
    sample_by: str | None = None


def _parts(source: Source) -> list[str | HubData]:
    return [part.source for part in source] if isinstance(source, list) else [source]


def name_of(source: Source) -> str:
    return " + ".join(f"{p.dataset} ({p.split})" if isinstance(p, HubData) else p for p in _parts(source))


def read(source: Source, limit: int | None = None) -> list[Record]:
    return list(stream(source, limit, warns=True))


def stream(
    source: Source, limit: int | None = None, *, per_file: int | None = None, warns: bool = False
) -> Iterator[Record]:
    """The first `limit` rows of a source, or of each in a list. Blank rows are skipped.

    With `per_file`, only that many of each file's rows are yielded, and no more is read than that takes.
    """
    files = files_of(source)
    for part, own in enumerate(_parts(source)):
        count, ours = 0, [file for file in files if file.part == part]
        for file in ours:
            # A limit runs on from one file to the next, so the earlier files have to be counted.
            stop = per_file if per_file and (limit is None or file is ours[-1]) else None
            for index, record in enumerate(islice(islice(_records(file), stop), limit and limit - count)):
                count += 1
                if per_file is None or index < per_file:
                    yield record
        if not count:
            raise InputError(f"{name_of(own)} has no rows. Add some, or name another file.")
        if warns and isinstance(own, str) and (others := [p for p in _candidates(own) if not reader_of(p)]):
            log.warning(f"Skipped {len(others)} files of unsupported types in {own}, such as {others[0].name}")


def _records(file: File) -> Iterator[Record]:
    rows = (
        read_hub(file.location) if isinstance(file.location, HubData) else read_file(file.location, file.sample_by)
    )
    return (Record(line, fields, file.name) for line, fields in rows)


def files_of(source: Source) -> list[File]:
    found = [(location, number) for number, part in enumerate(_parts(source)) for location in _locations(part)]
    paths = [location for location, _ in found if isinstance(location, Path)]
    if isinstance(source, HubData) or (isinstance(source, str) and paths == [Path(source)]):
        return [File("", found[0][0])]
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""

    def label(location: Path | HubData) -> str:
        if isinstance(location, Path):
            return location.relative_to(root).as_posix()
        return "/".join(filter(None, (location.dataset, location.config, location.split)))

    by = [part.sample_by for part in source] if isinstance(source, list) else [None]
    files = [File(label(location), location, number, by[number]) for location, number in found]
    if len({file.name for file in files}) < len(files):
        raise InputError(f"{name_of(source)} names a file twice. To repeat its rows, give it a `weight`.")
    return files


def _candidates(source: str) -> list[Path]:
    """The files under a folder or matching a glob, except hidden files, READMEs and licences."""
    path = Path(source)
    if path.is_file():
        return []
    if saved := _saved_files(path):
        return saved
    pattern = f"{glob.escape(source)}/**" if path.is_dir() else source
    found = map(Path, glob.iglob(pattern, recursive=True))  # noqa: PTH207
    return sorted(p for p in found if p.is_file() and not _ABOUT.fullmatch(p.name))


def saved_splits(folder: Path) -> list[str]:
    """The splits of a `DatasetDict` that `save_to_disk` wrote. Any other path has none."""
    is_saved = (folder / "dataset_dict.json").is_file()
    return sorted(state.parent.name for state in folder.glob("*/state.json")) if is_saved else []


def _saved_files(folder: Path) -> list[Path]:
    """The files of a `save_to_disk` folder. Its state names them, since `map` leaves its cache files there too."""
    if len(splits := saved_splits(folder)) > 1:
        raise InputError(f"{folder} has the splits {', '.join(splits)}. Name one, as {folder / 'SPLIT'}.")
    folder = folder.joinpath(*splits)
    if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return []
    try:
        state = json.loads((folder / "state.json").read_text(encoding="utf-8"))
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / 'state.json'} is damaged. Save the data set again.") from error


def _locations(source: str | HubData) -> list[Path] | list[HubData]:
    if isinstance(source, HubData):
        return [source]
    if (path := Path(source)).is_file():
        return [path]
    if is_run(path) and (path / GENERATIONS).is_file():
        raise InputError(f"{path} is the folder of a run. Name its rows, {path / GENERATIONS}.")
    if not (files := [file for file in _candidates(source) if reader_of(file)]):
        if path.is_dir() or re.search(r"[*?]", source):
            raise InputError(f"There is no data file in {source}. Check the spelling, or name one file.")
        beside = [entry.name for entry in path.parent.glob("*")]
        raise InputError(f"The data file {path} does not exist.{suggest(path.name, beside)}")
    names = [os.path.relpath(file, os.path.commonpath(files)) for file in files]
    prose = {name for name in names if suffix_of(Path(name)) in PROSE}
    held = {name for name in names if name not in prose and _HELD_OUT.search(name)}
    for odd, mix in ((held, "held-out rows with training rows"), (prose, "plain text with structured rows")):
        if 0 < len(odd) < len(names):
            raise InputError(
                f"{source} holds both {min(set(names) - odd)} and {min(odd)}, which would mix {mix}. Name one "
                "file, a glob such as `train*.jsonl`, or a list of files."
            )
    return files


def stamp_of(source: Source) -> str | None:
    """The files' sizes and modification times, as a cheap test for changes. None if missing or on the Hub."""
    try:
        states = [file.location.stat() for file in files_of(source) if isinstance(file.location, Path)]
    except InputError:
        return None
    return " ".join(f"{state.st_size} {state.st_mtime_ns}" for state in states) or None
