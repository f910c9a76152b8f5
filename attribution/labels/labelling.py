"""Makes the labels: each query's loss after a real fine-tune on each subset.

A fine-tune's key is a digest of everything that affects its result. It runs only if that key is neither in the run
folder nor in the cache.
"""

import json
import logging
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from attribution.embedder import digest
from attribution.labels.lds import Matrix, check_losses
from attribution.labels.subsets import SubsetPlan, role_of
from attribution.labels.target import Target
from lmbase import heap, processes
from lmbase.cache import cache_folder, caching
from lmbase.data.rows import Row, fingerprint
from lmbase.progress import Progress
from lmbase.runs import FORMAT_VERSION, LABELS, RunWriter

log = logging.getLogger(__name__)
QUERIES, LABEL = "queries.json", "label"
_CACHE = "labels-v1"
_EARLY_CHECK = 4  # Labels without variance are refused after this many fine-tunes.


class Labeller:
    def __init__(self, target: Target, rows: dict[int, Row], plan: SubsetPlan, run: Path) -> None:
        self._target, self._rows, self._plan = target, rows, plan
        self.queries = [Row(row.line, (answer,)) for row in self._subset(plan.queries) for answer in row.answers]
        asked = fingerprint(self.queries)
        self._keys = [digest((target.identity, asked, fingerprint(self._subset(s)))) for s in plan.subsets]
        self._known: dict[str, list[float]] = {}
        for file in (run / LABELS, *map(_cached, self._keys)):
            # A label that is missing, or was truncated by a kill, is made again.
            with suppress(OSError, ValueError, KeyError, TypeError), file.open(encoding="utf-8") as lines:
                self._known.update((entry["key"], entry["test_loss"]) for entry in map(json.loads, lines))

    def _subset(self, numbers: list[int]) -> list[Row]:
        return [self._rows[number] for number in numbers]

    @property
    def missing(self) -> list[list[Row]]:
        subsets = zip(self._keys, self._plan.subsets, strict=True)
        return [self._subset(numbers) for key, numbers in subsets if key not in self._known]

    @heap.collecting_only_new()  # Each fine-tune collects garbage twice.
    def make(self, folder: RunWriter, progress: Progress) -> Matrix:
        """[queries, subsets] losses. Each answer of a query's row is a query of its own."""
        plan, keys = self._plan, self._keys
        folder.write_json(QUERIES, {"format_version": FORMAT_VERSION, "rows": plan.queries, "tested": plan.tested})
        folder.write(LABELS, "".join(self._line(index) for index, key in enumerate(keys) if key in self._known))
        if done := len(keys) - len(self.missing):
            log.info(f"{done} of the {len(keys)} fine-tunes are reused from the cache or an earlier attempt")
        for index, key in enumerate(keys):
            if key not in self._known:
                progress("Fine-tunes", done, len(keys))
                ahead = (later for later in range(index, len(keys)) if keys[later] not in self._known)
                done += self._add(list(islice(ahead, processes.worker_count())), folder)
                progress("Fine-tunes", done, len(keys))
            elif not _cached(key).exists():
                self._cache(index)
            if index + 1 in (_EARLY_CHECK, len(keys)):
                check_losses(losses := np.array([self._known[key] for key in keys[: index + 1]]).T)
        folder.write(LABELS, "".join(map(self._line, range(len(keys)))))  # in order
        return losses

    def measure(self, index: int) -> list[float]:
        return self._target.losses(self._subset(self._plan.subsets[index]), self.queries)

    def _add(self, indices: list[int], folder: RunWriter) -> int:
        """Runs these fine-tunes at once, one per worker."""
        for index, losses in zip(indices, processes.spread(LABEL, self.measure, indices), strict=True):
            self._known[self._keys[index]] = losses
            with (folder.path / LABELS).open("a", encoding="utf-8") as file:
                file.write(self._line(index))
            folder.log("labelled", subset=index, loss=float(np.mean(losses)))
            self._cache(index)
        return len(indices)

    def _cache(self, index: int) -> None:
        with caching(_cached(self._keys[index])) as partial:
            partial.write_text(self._line(index), encoding="utf-8")

    def _line(self, index: int) -> str:
        key = self._keys[index]
        entry = {"role": role_of(index), "key": key, "train_subset": self._plan.subsets[index]}
        return json.dumps(entry | {"test_loss": self._known[key]}) + "\n"


def _cached(key: str) -> Path:
    return cache_folder() / _CACHE / f"{key}.json"
