"""`generations.jsonl`, which grows a batch of rows at a time, and is continued after an interruption."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from align.generate.prompts import PromptRow
from lmbase.chat.requests import Reply
from lmbase.data.messages import Text
from lmbase.data.records import place_of
from lmbase.data.schemas import generations
from lmbase.data.schemas.generations import DETAILS, ERROR, FINISH_REASONS, LENGTH, STOP
from lmbase.rewards.rollouts import RewardScores
from lmbase.runs import GENERATIONS, Run, RunWriter

_VERSION_KEY = "generations_version"


def row_of(
    prompt: PromptRow, replies: Sequence[Reply], scores: RewardScores | None, *, verbatim: bool
) -> dict[str, Any]:
    """A prompt that cannot be used has no replies."""
    details = {"row": prompt.number} | place_of(prompt.record)
    if prompt.example and prompt.rollout:
        details |= generations.prompt_details(prompt.example, verbatim=verbatim)
        details |= generations.input_details(prompt.rollout.example, prompt.example, prompt.rollout.expected)
        details |= {"prompt_truncated": prompt.note} if prompt.note else {}
    details[FINISH_REASONS] = [ERROR if own.failure else LENGTH if own.cut_off else STOP for own in replies]
    details["tokens"] = [own.reply_tokens for own in replies]
    if any(own.reasoning for own in replies):
        details["reasoning"] = [own.reasoning for own in replies]
    if any(own.refused for own in replies):
        details["refused"] = [own.refused for own in replies]
    if scores and any(scores.feedback):
        details["feedback"] = scores.feedback
    if scores and len(scores.parts) > 1:
        details["reward_parts"] = scores.parts
    if error := next((own.failure for own in replies if own.failure), "") if replies else prompt.note:
        details["error"] = error
    is_continued = isinstance(prompt.example, Text)  # Its first space is then part of the text.
    texts = [None if own.failure else own.text if is_continued else own.text.strip() for own in replies]
    return generations.output_row(prompt.record.fields, texts, scores and scores.totals, details)


def rows_in(file: Path) -> Iterator[dict[str, Any]]:
    with file.open("rb") as lines:
        yield from map(json.loads, lines)


class GenerationsFile:
    def __init__(self, folder: RunWriter) -> None:
        """Only a run that resumes still has its entries in `run.json`. Any other starts the file again."""
        self.path, self.rows = folder.path / GENERATIONS, 0
        if _VERSION_KEY in Run(folder.path).record and self.path.exists():
            self._keep_complete_rows()
        else:
            folder.write(GENERATIONS, "")
            folder.record(**{_VERSION_KEY: generations.FORMAT_VERSION})

    def _keep_complete_rows(self) -> None:
        size = 0
        with self.path.open("r+b") as file:
            for line in file:
                if not _is_row(line, self.rows):
                    break
                size, self.rows = size + len(line), self.rows + 1
            file.truncate(size)

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        with self.path.open("ab") as file:
            for row in rows:
                file.write(f"{_as_json(row)}\n".encode(errors="backslashreplace"))
                self.rows += 1


def _as_json(row: Mapping[str, Any]) -> str:
    """Python would write NaN and Infinity, which are not JSON. NaN is how pandas marks a missing value."""
    lenient = json.dumps(row, default=str)
    strict = json.loads(lenient, parse_constant=lambda name: None if name == "NaN" else name)
    return json.dumps(strict, ensure_ascii=False)


def _is_row(line: bytes, number: int) -> bool:
    try:
        details = json.loads(line)[DETAILS]
        is_ours = (details["row"], details["format_version"]) == (number, generations.FORMAT_VERSION)
    except (ValueError, KeyError, TypeError):
        return False
    return is_ours and line.endswith(b"\n")
