"""The token cache on disk: one folder for each source, tokenizer, chat template and settings.

A folder's manifest is written last, and holds a checksum of each file and of itself. It is checked on every use,
and a folder that fails the check is built again. One process builds a folder while the others wait for it.
"""

import hashlib
import json
import logging
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock, Timeout

from lmbase.cache import cache_folder
from lmbase.data.cache.rows import CachedRows, CachedTable
from lmbase.data.cache.tokenizing import INDEX, TOKENS, BatchTokenizer, tokenize
from lmbase.data.config import HubData, Source
from lmbase.data.formats import sheets
from lmbase.data.formats.arrow import read_hub
from lmbase.data.rendering import PromptRenderer, Renderer
from lmbase.data.report import DataReport, Observations
from lmbase.data.rows import PROMPTS
from lmbase.data.sources import files_of, stream
from lmbase.data.tables import TableSchema
from lmbase.disk import is_full
from lmbase.patching import patched
from lmbase.progress import current_progress

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_INDEX, _TOKENS, _MANIFEST = "index.arrow", "tokens.arrow", "manifest.json"
_KEPT_SECONDS = 30 * 24 * 3600
_QUIET_ROWS = 2000  # Fewer rows take about a second, and need no progress bar.
_KEY = re.compile(r"[0-9a-f]{32}")


class SourceToTokenize(NamedTuple):
    source: Source
    limit: int | None
    schema: TableSchema


class TokenizedSource(NamedTuple):
    rows: CachedRows  # all that were kept
    report: DataReport
    fingerprint: str  # `rows.fingerprint` of them. That of prompts also covers every field of every row.


def tokenized(data: SourceToTokenize, renderer: Renderer) -> TokenizedSource:
    """The source's rows from the cache, which is built first if it does not have them."""
    content = _content_digest(data.source)
    if data.schema.kind == PROMPTS:
        renderer = PromptRenderer(renderer.template, renderer.max_length, renderer.verbatim)
    with _locked(_key(data, content, renderer), data.schema.source) as folder:
        if not (manifest := _verified(folder)):
            _remove_unused(folder.parent)
            with patched(sheets.log, disabled=True):  # It gave its warnings when the schema was read.
                manifest = _build(folder, data, renderer)
            # If the source grew or changed meanwhile, these rows serve this run but do not belong to the key.
            if _content_digest(data.source) == content:
                (folder / _MANIFEST).write_text(json.dumps([manifest, _digest(manifest)]), encoding="utf-8")
        folder.touch()
        table = CachedTable(folder / _INDEX, folder / _TOKENS, manifest["files"])
    rows = CachedRows(table, np.flatnonzero(table.index["pieces"].to_numpy()))
    notes = table.notes(dropped=False), table.notes(dropped=True)
    report = DataReport(data.schema, rows, rows.numbers, *notes, Observations(**manifest["seen"]))
    return TokenizedSource(rows, report, manifest["fingerprint"])


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _content_digest(source: Source) -> str:
    """It depends on the files' names within the source and on their content, but not on where they are."""
    return _digest(
        [(file.name, file.part, file.sample_by, _content_of(file.location)) for file in files_of(source)]
    )


def _content_of(location: Path | HubData) -> Any:
    if isinstance(location, Path):
        return location.suffixes[-2:], _checksum(location)
    if re.fullmatch(r"[0-9a-f]{40}", location.revision or ""):
        return location.model_dump()
    digest = xxhash.xxh3_128()  # A branch, or a folder that `datasets` reads, may change under the same name.
    for row in read_hub(location):
        digest.update(ascii(row).encode())
    return digest.hexdigest()


@cache
def _code_digest() -> str:
    """A change to the code that reads and renders rows, or to a library that it uses, may change the tokens."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    libraries = ("transformers", "tokenizers", "jinja2", "datasets", "pyarrow", "openpyxl")
    return _digest([*map(_checksum, files), *map(version, libraries)])


def _key(data: SourceToTokenize, content: str, renderer: Renderer) -> str:
    settings = data.limit, data.schema.identity, renderer.max_length, renderer.verbatim
    return _digest([content, settings, renderer.template.digest, _code_digest()])


@contextmanager
def _locked(key: str, name: str) -> Iterator[Path]:
    with ExitStack() as stack:
        folder = cache_folder() / f"tokens-v{FORMAT_VERSION}" / key
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                log.info(f"Waiting for another process that is tokenizing {name}")
                stack.enter_context(lock)
            folder.mkdir(exist_ok=True)
        except OSError as error:
            if is_full(error):
                raise
            log.warning(
                f"The cache {cache_folder()} cannot be written to ({error.strerror}), so {name} is tokenized at "
                "every start. Set TRIMTAB_CACHE to another folder"
            )
            folder = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))) / key
            folder.mkdir()
        yield folder


def _verified(folder: Path) -> dict[str, Any] | None:
    if not any(folder.iterdir()):
        return None
    with suppress(OSError, ValueError, TypeError):
        manifest, digest = json.loads((folder / _MANIFEST).read_bytes())
        is_ours = _digest(manifest) == digest and manifest["key"] == folder.name
        if is_ours and all(_checksum(folder / name) == own for name, own in manifest["checksums"].items()):
            return dict(manifest)
    log.warning(f"The token cache in {folder} is incomplete or damaged, so it is built again")
    return None


def _build(folder: Path, data: SourceToTokenize, renderer: Renderer) -> dict[str, Any]:
    for name in (_MANIFEST, _INDEX, _TOKENS):
        (folder / name).unlink(missing_ok=True)  # A run that has the old file mapped keeps its content.
    # Counting also finds a broken line in seconds, and not after all the rows before it have been tokenized.
    count = sum(1 for _ in stream(data.source, data.limit))
    files = [file.name for file in files_of(data.source)]
    work = BatchTokenizer(data.schema, renderer, files)
    fingerprint, seen, done, progress = xxhash.xxh3_128(), Observations(), 0, current_progress.get()
    try:
        with (
            pa.ipc.new_file(str(folder / _INDEX), INDEX) as index,
            pa.ipc.new_file(str(folder / _TOKENS), TOKENS) as tokens,
        ):
            for batch in tokenize(work, stream(data.source, data.limit), count, data.schema.source):
                index.write_batch(batch.index_part)
                tokens.write_batch(batch.tokens_part)
                fingerprint.update(batch.digests)
                seen.add(batch.seen)
                done += len(batch.index_part)
                if count >= _QUIET_ROWS:
                    progress("Tokenizing", done, max(count, done))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return {
        "format_version": FORMAT_VERSION,
        "key": folder.name,
        "checksums": {name: _checksum(folder / name) for name in (_INDEX, _TOKENS)},
        "files": files,
        "fingerprint": fingerprint.hexdigest(),
        "seen": vars(seen),
    }


def _remove_unused(root: Path) -> None:
    """Every edit of a data file leaves a folder behind, which may be larger than the file."""
    for folder in root.iterdir():
        with suppress(OSError):  # Another process may be using it, or removing it.
            if _KEY.fullmatch(folder.name) and time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                with FileLock(folder.with_suffix(".lock"), blocking=False):
                    shutil.rmtree(folder)
