"""`spending.jsonl`, the record of what a run has spent. It only grows, so it survives any interruption.

A line with `add` changes one model's totals. A request adds its upper bound before it is sent, and a correction
once its usage is known. So the sum is never too low, wherever the process is killed.
"""

import json
import threading
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from lmbase.chat.requests import Reply
from lmbase.errors import InputError, first_line

FORMAT_VERSION = 1


class Ledger:
    """Without a path it is in memory. It also holds what a search needs in order to replay at no cost."""

    def __init__(self, path: Path | None = None) -> None:
        self._path, self._lock = path, threading.Lock()
        self.totals: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by model
        self.unusable: dict[str, Reply] = {}  # the replies that the cache does not keep, by model and request
        self.approved: set[str] = set()  # the reserves for the final test that were found to fit
        self.fell_short = False  # whether the final test has ever lost rows to the budget
        if path is not None:
            self._read(path)

    def write(self, **entry: Any) -> None:
        entry = {"format_version": FORMAT_VERSION, **entry}
        with self._lock:
            if self._path is not None:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(entry) + "\n")
            self._apply(entry)

    def _apply(self, entry: dict[str, Any]) -> None:
        if "add" in entry:
            self.totals[entry["model"]].update(entry["add"])
        elif "unusable" in entry:
            self.unusable[entry["unusable"]] = Reply(**entry["reply"])
        elif "approved" in entry:
            self.approved.add(entry["approved"])
        elif "fell_short" in entry:
            self.fell_short = True
        elif entry["ask_again"]:
            self.unusable.clear()

    def _read(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            *lines, incomplete = file.read().split(b"\n")
            for number, line in enumerate(lines, 1):
                try:
                    if not (is_newer := (entry := json.loads(line))["format_version"] > FORMAT_VERSION):
                        self._apply(entry)
                except (ValueError, KeyError, TypeError) as error:
                    raise InputError(
                        f"Line {number} of {path} is damaged ({first_line(error)}), so it is not known what the "
                        "run has spent. Move the file away to count from zero again."
                    ) from error
                if is_newer:
                    raise InputError(f"{path} was written by a newer Trimtab. Upgrade to open it.")
            file.truncate(file.tell() - len(incomplete))
