"""Running a model on a task's rows under given prompts, and grading its replies."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from lmbase.chat.calls import Caller
from lmbase.chat.requests import Request
from lmbase.data.messages import Turns, turn
from lmbase.progress import Progress
from lmbase.tasks import judging, slots
from lmbase.tasks.metrics import Case, Grade, failed_grade
from lmbase.tasks.task import Task

_Key = tuple[Task, str, str, tuple[int, ...], int]


class Trial(NamedTuple):
    """One system prompt and one user prompt, to be run on some rows of a task."""

    task: Task
    system: str
    prompt: str
    cases: Sequence[Case]
    examples: tuple[Case, ...] | None = None  # few-shot examples. None stands for those that the task was given.

    @property
    def shots(self) -> tuple[Case, ...]:
        return self.task.examples if self.examples is None else self.examples

    def messages(self, case: Case) -> Turns:
        """A conversation's own system message is sent only if the trial has no system prompt."""
        system = slots.fill_system(self.system, case.variables) if self.system else case.system
        return [turn("system", system)] * bool(system) + self.example_turns() + self.task.turns(self.prompt, case)

    def example_turns(self) -> Turns:
        shots = enumerate(self.shots)
        return [message for at, case in shots for message in self.task.example_turns(self.prompt, case, at)]

    def requests(self) -> list[Request]:
        return list(map(self._request, self.cases))

    def _request(self, case: Case) -> Request:
        messages, metric = self.messages(case), self.task.metric
        if self.task.by_likelihood and not case.rubric:
            return Request(messages, choices=tuple(metric.labels), tools=case.tools)
        return Request(messages, stop=None if case.rubric else metric.stop, tools=case.tools)


class Grader:
    """It remembers every grade, so grading the same row under the same prompts again makes no call.

    If the model or the judge fails on a row, the grade's reply has a `failure`, and its score is NaN.
    """

    def __init__(self, base: Caller, judge: Caller | None, progress: Progress) -> None:
        self.base, self._judge, self._progress = base, judge, progress
        self._known: dict[_Key, Grade] = {}
        self._answered: set[int] = set()  # the ids of the rows that have a score under some prompt

    def grade(self, trials: Sequence[Trial], stage: str) -> list[list[Grade]]:
        """Sends the requests of all the trials as one batch, to keep a server or a GPU busy."""
        new = [t._replace(cases=[case for case in t.cases if _key(t, case) not in self._known]) for t in trials]
        rows = [(trial, case) for trial in new for case in trial.cases]
        requests = [request for trial in new for request in trial.requests()]
        replies = self.base.ask(requests, partial(self._progress, stage))
        grades = [failed_grade(case, reply) for (_, case), reply in zip(rows, replies, strict=True)]
        for task in dict.fromkeys(trial.task for trial in new):
            own = [at for at, (trial, _) in enumerate(rows) if trial.task is task and not replies[at].failure]
            for at in (at for at in own if rows[at][1].rubric):  # The judge scores these below.
                grades[at] = Grade(rows[at][1], replies[at], replies[at].spoken or None, 0.0)
            own = [at for at in own if not rows[at][1].rubric]
            answered = [(rows[at][1], requests[at].messages, replies[at]) for at in own]
            for at, grade in zip(own, task.metric.grade_all(answered), strict=True):
                grades[at] = grade
        judged = [index for index, (_, case) in enumerate(rows) if case.rubric and grades[index].answer]
        if judged:
            assert self._judge is not None
            work = [_to_grade(rows[index][0].task, grades[index]) for index in judged]
            scores = judging.judge(self._judge, work, partial(self._progress, f"{stage}, judging"))
            for index, score in zip(judged, scores, strict=True):
                grade = grades[index]
                if isinstance(score, str):
                    grades[index] = failed_grade(grade.case, grade.reply._replace(failure=score))
                else:
                    reasons = "" if rows[index][0].task.is_plain else score.reasons
                    grades[index] = grade._replace(score=score.score, feedback=reasons)
        self._answered.update(id(grade.case) for grade in grades if not grade.reply.failure)
        self._known.update((_key(trial, case), grade) for (trial, case), grade in zip(rows, grades, strict=True))
        return [[self._known[_key(trial, case)] for case in trial.cases] for trial in trials]

    def scores(self, trials: Sequence[Trial], stage: str) -> list[float | None]:
        """A row that failed in one trial is left out of all of them. A trial with no row left has no score."""
        graded = self.grade(trials, stage)
        failed = {id(grade.case) for grades in graded for grade in grades if grade.reply.failure}
        kept = ([grade for grade in grades if id(grade.case) not in failed] for grades in graded)
        return [trial.task.metric.total(own) if own else None for trial, own in zip(trials, kept, strict=True)]

    def is_blocked(self, trials: Sequence[Trial]) -> bool:
        """Whether these graded trials failed on most of a task's rows, of those that work under other prompts."""
        failures: dict[Task, list[bool]] = {}
        for trial in trials:
            grades = (self._known[_key(trial, case)] for case in trial.cases if id(case) in self._answered)
            failures.setdefault(trial.task, []).extend(bool(grade.reply.failure) for grade in grades)
        return any(sum(own) > len(own) / 2 for own in failures.values())

    def grades(self) -> list[tuple[Task, Grade]]:
        """Every grade so far, in the order in which it was first asked for."""
        return [(key[0], grade) for key, grade in self._known.items()]


def check_scoring(tasks: Iterable[Task], *, is_local: bool) -> None:
    for task in tasks:
        if task.by_likelihood and not is_local:
            raise task.error("`scoring: likelihood` needs a local model, not a server or a function. Remove it.")


def _to_grade(task: Task, grade: Grade) -> judging.ToGrade:
    """The judge sees the task's original prompt, because a tuned prompt could contain text that sways it."""
    request = task.shown(task.prompts[0], grade.case)
    return judging.ToGrade(grade.case.rubric, request, next(iter(grade.case.targets), None), grade.reply.spoken)


def _key(trial: Trial, case: Case) -> _Key:
    return trial.task, trial.system, trial.prompt, tuple(map(id, trial.shots)), id(case)
