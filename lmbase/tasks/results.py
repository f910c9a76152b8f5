"""A task's graded test rows as the per-row results of `rows.jsonl`, which `lmbase.metrics.intervals` reads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from lmbase.chat.notes import FailedRow, ReplyNotes, require_most
from lmbase.data.records import place_of
from lmbase.tasks.metrics import Grade, MacroF1, truth
from lmbase.tasks.task import Task, identity

# For each user prompt, the grades of the same rows.
Graded = Sequence[Sequence[Grade]]
# Stored as `grading` in `run.json`. It goes up when a release scores the same replies differently.
GRADING_REVISION = 2


def failed_row(task: Task, grade: Grade, used_for: str) -> FailedRow:
    return {"task": task.name, **place_of(grade.case), "used_for": used_for, "reason": grade.reply.failure}


def failed_rows(task: Task, sides: Iterable[Graded], used_for: str) -> dict[int, FailedRow]:
    """The rows that failed on any side, by their index. If that is most of them, the run stops."""
    rows = list(zip(*(grades for graded in sides for grades in graded), strict=True))
    firsts = (next((grade for grade in grades if grade.reply.failure), None) for grades in rows)
    failed = {row: failed_row(task, grade, used_for) for row, grade in enumerate(firsts) if grade}
    require_most(list(failed.values()), len(rows))
    return failed


def note_truncated(notes: ReplyNotes, grades: Sequence[Grade], subject: str, limit_key: str) -> None:
    """For replies that began to answer, or thought without markup, and were truncated too soon to be graded."""
    scored = [grade for grade in grades if not grade.reply.failure]
    if count := sum(g.reply.cut_off and g.answer is None and bool(g.reply.spoken) for g in scored):
        notes.warn(
            f"{count:,} of {len(scored):,} {subject} were truncated before they gave an answer, and score 0. "
            f"Raise `{limit_key}`, and set a new `output`."
        )


def row_results(
    task: Task, sides: Mapping[str, Graded], failed: Mapping[int, FailedRow] | None = None
) -> list[dict[str, Any]]:
    """`sides` has the grades of `model`, and optionally those of `reference`.

    A failed row has no terms on either side. It keeps its line, so that the run can still be paired with others.
    """
    results = []
    for row, grade in enumerate(sides["model"][0]):
        case = grade.case
        own_rubric = [case.rubric] if case.rubric not in ("", task.rubric) else []
        key = xxhash.xxh3_64_hexdigest(ascii((task.name, identity(case), case.targets, *own_rubric)).encode())
        if failed and row in failed:
            terms = {"model": {}, "failure": failed[row]["reason"]}
        else:
            terms = {role: _side(task, [grades[row] for grades in graded]) for role, graded in sides.items()}
        results.append(
            {"id": key, "topic": key, "task": task.name, **place_of(case)}
            | {"prompt": task.shown(task.prompts[0], case), "expected": ", ".join(case.targets)}
            | terms
        )
    return results


def scoring_digest(tasks: Sequence[Task]) -> str:
    """Identifies the tasks' names, metrics and settings. Two runs' scores are comparable only if it is equal."""
    return xxhash.xxh3_64_hexdigest(
        ascii(sorted((t.name, t.metric_name, t.grading_rules) for t in tasks)).encode()
    )


def _side(task: Task, grades: list[Grade]) -> dict[str, Any]:
    side: dict[str, Any] = {
        "answer": grades[0].reply.text,
        "score": [sum(grade.score for grade in grades), len(grades)],
        "unparsed": [sum(grade.answer is None for grade in grades), len(grades)],
    }
    side |= {"feedback": grades[0].feedback} if grades[0].feedback else {}
    return side | ({"labels": [(truth(g), g.answer) for g in grades]} if isinstance(task.metric, MacroF1) else {})
