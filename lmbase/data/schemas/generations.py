"""The rows that `task: generate` writes, and how training reads them.

A row keeps its input's fields, which may include an answer, a label or ratings. None of those is read: the prompt
comes from the field `generated`, exactly as the model got it, and the answers come from `candidates`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmbase.data import thinking
from lmbase.data.candidates.ratings import Ratings, UnreadableRating, check_count
from lmbase.data.candidates.selection import ONLY_TWO, ONLY_TWO_LABELS, TIE, Selection, in_order
from lmbase.data.config import Columns, named_in
from lmbase.data.layouts import Layout
from lmbase.data.messages import Chat, Example, Text, structure, to_turns, turn
from lmbase.data.records import Fields, Record, field_key
from lmbase.data.rows import COMPLETIONS, LABELLED, RANKINGS, DataKind
from lmbase.data.schemas.files import FileSchema
from lmbase.data.verdicts.spellings import as_number
from lmbase.errors import InputError, LeftOut, RowError, quoted
from lmbase.runs import Run, is_run

FORMAT_VERSION = 1
DETAILS, FINISH_REASONS = "generated", "finish_reasons"
STOP, LENGTH, ERROR = "stop", "length", "error"  # the finish reasons
_WRITTEN = ("candidates", "scores", DETAILS)
_UNFINISHED = "a candidate was cut off at `max_new_tokens`, so it is trained on without a stop token"
_ONLY_THINKING = "a candidate that was cut off in its thinking is left out"
_LOWEST = "its best candidate has the lowest score (`data.label_threshold` leaves such rows out)"


def output_row(fields: Any, candidates: list[Any], scores: list[Any] | None, details: Fields) -> dict[str, Any]:
    """An input field that has the name of a new one gets `input_` in front."""
    own = fields if isinstance(fields, dict) else {"input_row": fields}
    taken, row = {field_key(str(name)) for name in own}, {}
    for name, value in own.items():
        if field_key(str(name)) in _WRITTEN:
            while field_key(name) in taken:
                name = f"input_{name}"
            taken.add(field_key(name))
        row[name] = value
    row |= {"candidates": candidates} | ({} if scores is None else {"scores": scores})
    return row | {DETAILS: {"format_version": FORMAT_VERSION, **details}}


def prompt_details(example: Example, *, verbatim: bool) -> dict[str, Any]:
    """The entries of `generated` that `GenerationSchema` makes the same prompt from."""
    if isinstance(example, Text):
        return {"prompt": example.prompt} | ({"verbatim": True} if verbatim or not example.is_request else {})
    arguments = example.template_arguments
    return {"prompt": example.prompt} | ({"chat_template_kwargs": arguments} if arguments else {})


def input_details(own: Example, asked: Example, answer: str | None) -> dict[str, Any]:
    """The entries of `generated` with which a later evaluation gives a reward what this run gave it."""
    was_text = isinstance(own, Text) and isinstance(asked, Chat) and not own.is_transcript
    return ({"from_text": True} if was_text else {}) | ({} if answer is None else {"expected": answer})


def unanswered(details: Fields) -> Example:
    """The inverse of `prompt_details`."""
    if isinstance(prompt := details.get("prompt"), str):
        return Text(prompt, (), is_request=not details.get("verbatim"))
    return Chat(to_turns(prompt), (), template_arguments=structure(details, "chat_template_kwargs", dict))


def is_generated(fields: Any, columns: Columns) -> bool:
    if DETAILS in named_in(columns.get("ignore", [])) or not (isinstance(fields, dict) and "candidates" in fields):
        return False
    try:
        return {"format_version", FINISH_REASONS} <= set(structure(fields, DETAILS, dict))
    except RowError:
        return False


class GenerationSchema(FileSchema):
    """With a threshold, a candidate that scores less is bad, and is never imitated or chosen."""

    def __init__(self, name: str, rows: Iterator[Record], columns: Columns, threshold: float | None) -> None:
        super().__init__(name, rows, columns, needs_labels=False, threshold=None)
        self.score_threshold, self._scores = threshold, self.fields.columns.get("scores", "scores")
        self._has_scores = self._scores in self.found
        for ours in self.fields.columns.keys() - {"scores"}:
            raise InputError(
                f"`data.columns.{ours}` has no effect, because `task: generate` wrote {name}, with the prompts "
                f"that it sampled from. Remove it. To read the other fields instead, add `ignore: [{DETAILS}]`."
            )

    def has_pairs(self) -> bool:
        return self._has_scores and any(len(merits) > 1 for merits in self._first_scores())

    def _first_scores(self) -> Iterator[tuple[float, ...]]:
        for row in self._rows:
            try:
                yield self._ordered(row)[0].scores
            except RowError:
                continue  # It is dropped later, with its reason.

    def choose_layout(self, readable: Sequence[DataKind], kind: DataKind) -> None:
        if not self._has_scores and (kind != COMPLETIONS or self.score_threshold is not None):
            needs = "`data.label_threshold`" if kind == COMPLETIONS else "this task"
            raise InputError(
                f"The candidates in {self._name} have no `scores`, which {needs} needs. Give `task: generate` a "
                "`reward`, or add that field yourself, with a number for each candidate."
            )
        first = [own for own in self._first_scores() if own] if self._has_scores else []
        self._kind, self._lowest, self.doubts = kind, None, []
        if kind == COMPLETIONS and self.score_threshold is None and first:
            lowest, highest = min(own[-1] for own in first), max(own[0] for own in first)
            if (lowest < highest or lowest <= 0) and (count := sum(own[0] == lowest for own in first)):
                self._lowest = lowest
                self.doubts.append(
                    f"in {count} of its first {len(first)} rows, even the best candidate has the lowest score "
                    f"({lowest:g}), and is trained on; set `data.label_threshold` to the least score of a good one"
                )
        if is_run(folder := Path(self._name).parent) and folder.is_absolute() and Run(folder).status != "finished":
            self.doubts.append(
                f"the run {folder} has not finished, so rows may be missing; run it again to resume"
            )
        name = "generated candidates" + ", the best of each row" * (kind == COMPLETIONS and self._has_scores)
        self.layout = Layout(name, ("candidates", DETAILS), self.example, kind)
        self.known, self.unread, self._rows, self._mapped = {*self.found}, [], [], []
        self.identity = [name, self._scores, self.score_threshold, self._lowest]

    def is_unread(self, name: str) -> bool:
        return False

    def example(self, raw: Fields) -> Example:
        ordered, finished = self._ordered(raw)
        texts, scores, ranks, remarks, labels = self._selected(ordered)
        details = structure(raw, DETAILS, dict)
        prompt = unanswered(details)
        answers: Any = texts if isinstance(prompt, Text) else tuple([turn("assistant", text)] for text in texts)
        unfinished = tuple(text.strip() not in finished for text in texts)
        remarks += (_UNFINISHED,) * any(unfinished)
        remarks += ("its candidates were sampled from a truncated prompt",) * ("prompt_truncated" in details)
        return replace(
            prompt,
            answers=answers,
            scores=scores,
            ranks=ranks,
            labels=labels,
            remarks=remarks,
            unfinished=unfinished,
        )

    def as_input(self, raw: Fields) -> tuple[Example, str | None]:
        """The prompt and the answer of the row that was sampled from. No candidate is its right answer."""
        prompt = unanswered(details := structure(raw, DETAILS, dict))
        if details.get("from_text") and isinstance(prompt, Chat):
            prompt = Text(prompt.prompt[-1]["content"], ())
        return prompt, None if (answer := details.get("expected")) is None else str(answer)

    def _ordered(self, raw: Fields) -> tuple[Selection, set[str]]:
        """The distinct candidates, best first, and the texts of those that ended by themselves."""
        if not is_generated(raw, {}):
            raise RowError(f"`candidates` or `{DETAILS}` is missing, although the file's first row has them")
        details, candidates = structure(raw, DETAILS, dict), structure(raw, "candidates", list)
        if as_number(str(details["format_version"])) != FORMAT_VERSION:
            raise InputError(f"{self._name} was written by a newer Trimtab. Upgrade to read it.")
        if details.get("error") and not any(candidates):
            raise LeftOut(f"nothing was generated for it: {details['error']}")
        reasons = structure(details, FINISH_REASONS, list)
        if len(reasons) != len(candidates) or not all(isinstance(text, str | None) for text in candidates):
            raise RowError(f"`candidates` must have one text for each of `{DETAILS}.{FINISH_REASONS}`")
        for reason in (reason for reason in reasons if reason not in (STOP, LENGTH, ERROR)):
            raise RowError(
                f"`{DETAILS}.{FINISH_REASONS}` has {quoted(reason, 40)}. Use {STOP}, {LENGTH} or {ERROR}"
            )
        scores = structure(raw, str(self._scores), list) if self._has_scores else [0] * len(candidates)
        if len(scores) != len(candidates):
            raise UnreadableRating(f"it has {len(candidates)} candidates, but {len(scores)} scores")
        order = sorted(range(len(candidates)), key=lambda at: reasons[at] != STOP)  # A finished one wins a tie.
        # A chat template would take such a text for the answer, and put empty thinking before it.
        if not (kept := [at for at in order if not thinking.is_unfinished(candidates[at] or "")]):
            raise LeftOut("every candidate was cut off in its thinking; raise `generation.max_new_tokens`")
        texts, merits, remarks, _ = in_order(
            [candidates[at] for at in kept], Ratings("score", [scores[at] for at in kept])
        )
        remarks += [_ONLY_THINKING] * (len(kept) < len(order))
        if not texts:
            raise LeftOut("no candidate has " + ("both a text and a score" if self._has_scores else "any text"))
        finished = {
            text.strip() for text, reason in zip(candidates, reasons, strict=True) if text and reason == STOP
        }
        return Selection(texts, merits, remarks=tuple(remarks)), finished

    def _selected(self, ordered: Selection) -> Selection:
        texts, scores, _, remarks, _ = ordered
        kind, threshold = self._kind, self.score_threshold
        if kind == LABELLED and threshold is not None:
            check_count(len(texts))
            return Selection(texts, remarks=remarks, labels=tuple(score >= threshold for score in scores))
        if threshold is not None and scores[0] < threshold:
            raise LeftOut(f"no candidate has a score of at least {threshold:g} (`data.label_threshold`)")
        if kind == COMPLETIONS:
            is_arbitrary = len(texts) > 1 and not self._has_scores
            remarks = ("its candidates have no scores, so the first complete one is used",) * is_arbitrary
            return Selection(texts[:1], remarks=remarks + (_LOWEST,) * (scores[0] == self._lowest))
        if scores[0] == scores[-1]:
            raise LeftOut(TIE)
        if kind == RANKINGS:
            check_count(len(texts))
            return ordered._replace(ranks=tuple(map(scores.index, scores)))
        ends, has_more = (texts[0], texts[-1]), len(texts) > 2
        if kind == LABELLED:
            return Selection(ends, remarks=remarks + (ONLY_TWO_LABELS,) * has_more, labels=(True, False))
        return Selection(ends, (scores[0], scores[-1]), remarks=remarks + (ONLY_TWO,) * has_more)
