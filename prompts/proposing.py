"""Candidates from the optimizer, each vetted before a call is spent on it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from lmbase.chat.calls import Caller
from lmbase.chat.requests import Reply
from lmbase.progress import Progress
from lmbase.tasks import slots
from prompts.config import Settings
from prompts.lineage import Candidate, Lineage
from prompts.splits import Split
from prompts.writers import Brief, Writer

# A run of this many words from a row is a copy, and so is the whole of a row of at least the second.
_COPIED_WORDS, _SHORTEST_ROW = 8, 5


class Proposer:
    def __init__(
        self,
        optimizer: Caller,
        writer: Writer,
        lineage: Lineage,
        splits: Iterable[Split],
        settings: Settings,
        progress: Progress,
    ) -> None:
        self._optimizer, self._writer, self._lineage = optimizer, writer, lineage
        self._retries, self._seed, self._progress = settings.search.retries, settings.seed, progress
        inputs = {" ".join(dict.fromkeys(case.slots.values())) for split in splits for case in split.train}
        runs = Counter(run for text in inputs for run in _telling_runs(text))
        # What many rows share is the task's wording, and not an example.
        self._rows = {run for run, count in runs.items() if count <= 2}

    def propose(self, briefs: Sequence[Brief], round: int, stage: str) -> list[Candidate | None]:
        """A candidate for each brief, or None where every try was rejected."""
        draws = [f"{self._seed} {brief.parent.search} {round} {index}" for index, brief in enumerate(briefs)]
        studied = [index for index, brief in enumerate(briefs) if brief.failures]
        asked = [replace(self._writer.analysis(briefs[index]), draw=draws[index]) for index in studied]
        replies = self._optimizer.ask(asked, partial(self._progress, f"{stage}, analysing"))
        analyses = dict(zip(studied, map(self._writer.read_analysis, asked, replies), strict=True))
        accepted: dict[int, Candidate] = {}
        for attempt in range(self._retries + 1):
            pending = [index for index in range(len(briefs)) if index not in accepted]
            asked = [
                replace(
                    self._writer.rewrite(briefs[index], analyses.get(index, "")), draw=f"{draws[index]} {attempt}"
                )
                for index in pending
            ]
            replies = self._optimizer.ask(
                asked, partial(self._progress, f"{stage}, writing{' again' * bool(attempt)}")
            )
            for index, request, reply in zip(pending, asked, replies, strict=True):
                brief = briefs[index]
                text, fault = self._vet(brief, self._writer.read_prompt(brief, request, reply), reply)
                candidate = self._lineage.add(text, brief.parent, round)
                candidate.analysis, candidate.rejected = analyses.get(index), fault
                if not fault:
                    accepted[index] = candidate
        return [accepted.get(index) for index in range(len(briefs))]

    def _vet(self, brief: Brief, written: str | None, reply: Reply) -> tuple[str, str | None]:
        if written is None:
            return reply.text, "cut_off" if reply.cut_off else "untagged"
        if not (written := written.strip()):
            return written, "empty"
        text = "\n\n".join([*(passage for passage in brief.keep if passage not in written), written])
        if brief.task:
            fields = brief.task.slots
            if {fields[slot] for slot in slots.slots_in(text, fields)} != set(fields.values()):
                return text, "slot_lost"
        elif "input" in set(slots.braced(text)) - set(slots.braced(brief.parent.text)):
            return text, "slot_added"
        if len(text) > brief.max_characters:
            return text, "too_long"
        if _runs(text) & self._rows - _runs(brief.parent.text):
            return text, "copied_row"
        if self._lineage.has(text, brief.parent):
            return text, "repeated"
        return text, None


def _words(text: str) -> list[str]:
    # A script without spaces counts by character.
    return re.findall(r"[\u2e80-\u9fff]|\w+", text.lower())


def _telling_runs(row: str) -> set[tuple[str, ...]]:
    words = _words(row)
    length = max(min(len(words), _COPIED_WORDS), _SHORTEST_ROW)
    return {tuple(words[start : start + length]) for start in range(len(words) - length + 1)}


def _runs(prompt: str) -> set[tuple[str, ...]]:
    words = _words(prompt)
    lengths = range(_SHORTEST_ROW, _COPIED_WORDS + 1)
    return {tuple(words[start : start + length]) for length in lengths for start in range(len(words) - length + 1)}
