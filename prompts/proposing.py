"""Asking the optimizer for candidate prompts, and validating each before any call is spent on scoring it."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

from lmbase.chat.calls import Caller
from lmbase.chat.requests import Reply, Request
from lmbase.errors import InputError
from lmbase.progress import Progress
from lmbase.tasks import slots
from prompts.config import PromptSettings
from prompts.edits import words
from prompts.lineage import Candidate, Lineage
from prompts.splits import Split
from prompts.writers.base import ProposalRequest, UnusableReply, Writer

# A prompt copies a row if it has 8 consecutive words of it, or the whole of a row of at least 5 words.
_COPIED_WORDS, _SHORTEST_ROW = 8, 5
Ngrams = set[tuple[str, ...]]


@dataclass(frozen=True)
class Proposer:
    optimizer: Caller | None  # None in an experiment that only scores the given prompts
    writer: Writer
    lineage: Lineage
    settings: PromptSettings
    progress: Progress
    placeholders: Set[str] = frozenset()  # the names that are filled in a system prompt

    def propose(
        self, proposals: Sequence[ProposalRequest], splits: Iterable[Split], round: int, stage: str
    ) -> list[Candidate | None]:
        """A candidate for each request, or None if every attempt was rejected. None may copy a row of `splits`."""
        assert self.optimizer is not None
        writer, row_ngrams = self.writer, _row_ngrams(splits)
        # These are part of the reply cache's keys. They make equal requests give separate samples.
        keys = [f"{self.settings.seed} {one.parent.search} {round} {index}" for index, one in enumerate(proposals)]
        analysed = [index for index, one in enumerate(proposals) if one.failures and not one.in_one_call]
        asked = [replace(writer.analysis(proposals[index]), draw=keys[index]) for index in analysed]
        replies = self.optimizer.ask(asked, partial(self.progress, f"{stage}, analysing failures"))
        analyses = dict(zip(analysed, map(writer.read_analysis, asked, replies), strict=True))
        accepted: dict[int, Candidate] = {}
        proposals = list(proposals)
        for attempt in range(self.settings.search.retries + 1):
            pending = [index for index in range(len(proposals)) if index not in accepted]
            asked = [
                replace(writer.rewrite(proposals[index], analyses.get(index, "")), draw=f"{keys[index]} {attempt}")
                for index in pending
            ]
            replies = self.optimizer.ask(
                asked, partial(self.progress, f"{stage}, writing{' again' * bool(attempt)}")
            )
            for index, request, reply in zip(pending, asked, replies, strict=True):
                proposal = proposals[index]
                text, reason = self._validate(proposal, request, reply, row_ngrams)
                candidate = self.lineage.add(text, proposal.parent, round)
                analysis = writer.read_analysis(request, reply) if proposal.in_one_call else analyses.get(index)
                candidate.analysis, candidate.rejected = analysis, reason
                if reason:
                    proposals[index] = replace(proposal, rejected=reason)
                else:
                    accepted[index] = candidate
        if replies and all(one.rejected == "request_failed" for one in self.lineage if one.round):
            raise InputError(f"Every request for a new prompt failed: {replies[-1].failure}.")
        return [accepted.get(index) for index in range(len(proposals))]

    def _validate(
        self, proposal: ProposalRequest, request: Request, reply: Reply, row_ngrams: Ngrams
    ) -> tuple[str, str | None]:
        """The candidate's text, and the reason to reject it."""
        if reply.failure:
            return "", "request_failed"
        try:
            text = self.writer.read_prompt(proposal, request, reply).strip()
        except UnusableReply as reason:
            return reply.text, str(reason)
        if not text:
            return text, "empty"
        if not proposal.protected:  # A free rewrite has no place for a passage that it lacks, so it goes first.
            text = "\n\n".join([*(passage for passage in proposal.keep if passage not in text), text])
        if proposal.task:
            fields = proposal.task.slots
            if {fields[slot] for slot in slots.slots_in(text, fields)} != set(fields.values()):
                return text, "slot_lost"
        elif "input" in set(slots.braced(text)) - set(slots.braced(proposal.parent.text)):
            return text, "slot_added"
        elif (filled := self._filled(text)) != (needed := self._filled(proposal.parent.text)):
            return text, "slot_lost" if needed - filled else "slot_added"
        if proposal.protected and (violation := proposal.protected.violation(text)):
            return text, violation
        if len(text) > proposal.max_characters:
            return text, "too_long"
        if _prompt_ngrams(text) & row_ngrams - _prompt_ngrams(proposal.parent.text):
            return text, "copied_row"
        is_unchanged = proposal.protected and text == proposal.parent.text.strip()
        return text, "repeated" if is_unchanged or self.lineage.has(text, proposal.parent) else None

    def _filled(self, system: str) -> set[str]:
        return set(map(slots.name_of, slots.placeholders(system))) & self.placeholders


def _row_ngrams(splits: Iterable[Split]) -> Ngrams:
    """The word sequences that identify a training row. One that many rows share is just the task's wording."""
    inputs = {" ".join(dict.fromkeys(case.slots.values())) for split in splits for case in split.train}
    counts: Counter[tuple[str, ...]] = Counter()
    for row in map(words, inputs):
        counts.update(_ngrams(row, max(min(len(row), _COPIED_WORDS), _SHORTEST_ROW)))
    return {ngram for ngram, count in counts.items() if count <= 2}


def _prompt_ngrams(prompt: str) -> Ngrams:
    return {ngram for size in range(_SHORTEST_ROW, _COPIED_WORDS + 1) for ngram in _ngrams(words(prompt), size)}


def _ngrams(text: list[str], size: int) -> Ngrams:
    return {tuple(text[start : start + size]) for start in range(len(text) - size + 1)}
