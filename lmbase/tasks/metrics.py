"""How a reply is graded, and how grades add up to a task's score."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lmbase.chat.reasoning import final_answer
from lmbase.chat.requests import Reply, Stop
from lmbase.data.messages import Chat, Message, Turns
from lmbase.data.records import Record
from lmbase.errors import RowError, first_line, quoted
from lmbase.metrics.intervals import macro_f1
from lmbase.rewards.functions import UserFunction
from lmbase.rewards.rollouts import Rollout
from lmbase.section import SettingError
from lmbase.tasks import answers, numerals, texts
from lmbase.tasks.structured import json_values, patterns, tool_calls

MetricFunction = Callable[..., Any]
_MAX_GUESSED_LABELS, _MAX_RATING_STEPS = 20, 5
MAX_DROPPED = 0.25  # the share of a task's rows that may be unusable
MAX_LABELS = 1000
NO_CALL = "[]"


class Case(NamedTuple):
    """One row of a task."""

    line: int
    slots: dict[str, str]  # the text that fills each placeholder of the user prompt
    targets: tuple[str, ...]  # Any one of them is a correct answer.
    fields: Mapping[str, Any]
    file: str = ""  # set if the rows come from several files
    written: tuple[str, ...] = ()  # the targets as the row has them
    turns: tuple[Message, ...] = ()  # of a conversation, without its system message and its answer
    system: str = ""  # a conversation's own system message
    answer: str = ""  # a conversation's last turn, if that gave the target
    tools: tuple[dict[str, Any], ...] = ()
    variables: Mapping[str, str] = {}  # the text that fills each placeholder of the system prompt
    rubric: str = ""  # If it has one, the judge grades it.
    context: tuple[str, ...] = ()  # what else tells it from a row with the same `slots`

    @property
    def input_length(self) -> int:
        said = [message["content"] for message in self.turns]
        return max(sum(map(len, self.slots.values())), sum(map(len, said))) + sum(
            map(len, self.variables.values())
        )


class Grade(NamedTuple):
    case: Case
    reply: Reply
    answer: str | None  # parsed from the reply, or None if that failed
    score: float
    feedback: str = ""  # from the user's function, or the judge's reasons


def failed_grade(case: Case, reply: Reply) -> Grade:
    return Grade(case, reply, None, math.nan)


class Metric:
    """Parses an answer from each reply and scores it against the targets."""

    has_labels = False
    needs_target = True
    takes_json = False  # whether a list in the target field is one JSON value, and not several right answers
    settings: tuple[str, ...] = ()  # the keys of a task that are passed to its constructor
    stop: Stop | None = None
    prompts: Sequence[str] = ()  # the task's own user prompts
    # Scores are comparable only under the same rules: the metric's settings, or the revision of its definition.
    rules = ""
    content = ""  # of a setting that can name a file, which must not change while a run is under way

    def __init__(self, labels: Sequence[str] = ()) -> None:
        self.labels = list(labels)

    def target(self, text: str) -> str:
        """Converts a row's target to the form that `read` returns. Raises `RowError` if that is impossible."""
        return text

    def read(self, reply: str) -> str | None:
        return reply or None

    def score(self, answer: str, case: Case) -> float:
        return max(self.match(answer, target) for target in case.targets)

    def match(self, answer: str, target: str) -> float:
        return float(answer == target)

    def grade(self, case: Case, reply: Reply) -> Grade:
        answer = self.read(reply.spoken)
        return Grade(case, reply, answer, 0.0 if answer is None else self.score(answer, case))

    def grade_all(self, rows: Sequence[tuple[Case, Turns, Reply]]) -> list[Grade]:
        """Each row comes with the messages that were sent for it."""
        return [self.grade(case, reply) for case, _, reply in rows]

    def total(self, grades: Sequence[Grade]) -> float:
        return fmean(grade.score for grade in grades)


class Strict(Metric):
    """The whole reply, character for character. Only the encodings of accents and line ends may differ."""

    def match(self, answer: str, target: str) -> float:
        ours, theirs = (unicodedata.normalize("NFC", text).replace("\r\n", "\n") for text in (answer, target))
        return float(ours == theirs)


class Exact(Metric):
    rules = "revision 2"

    def read(self, reply: str) -> str | None:
        return answers.span(reply)

    def match(self, answer: str, target: str) -> float:
        if json_values.is_container(target) and json_values.is_container(found := json_values.find(answer) or ""):
            return float(json_values.is_equal(json_values.parse(found), json_values.parse(target)))
        return float(texts.is_same(answer, target))

    def grade(self, case: Case, reply: Reply) -> Grade:
        if (answer := self.read(reply.spoken)) is None:
            return Grade(case, reply, None, 0.0)
        # A target can itself contain a marker such as "Answer:", and then the whole reply is right.
        is_right = any(texts.is_same(reply.spoken, target) for target in case.targets)
        return Grade(case, reply, answer, 1.0 if is_right else self.score(answers.as_written(reply.spoken), case))


class TokenF1(Exact):
    def match(self, answer: str, target: str) -> float:
        return texts.overlap(answer, target)


class Number(Metric):
    def target(self, text: str) -> str:
        if (found := numerals.number(text, units={"%"})) is None or not (
            numerals.is_number(text) or answers.marked(text)
        ):
            raise RowError("the target is not a number such as 1234.5, and has none after `####` or `Answer:`")
        return found

    def read(self, reply: str) -> str | None:
        return numerals.number(reply)

    def match(self, answer: str, target: str) -> float:
        return float(numerals.is_equal(answer, target))

    def grade(self, case: Case, reply: Reply) -> Grade:
        if reply.cut_off and not answers.marked(reply.spoken):  # Its last number is an intermediate step.
            return Grade(case, reply, None, 0.0)
        grade = super().grade(case, reply)
        # "50%" is 0.5, but it is also the answer 50 to a question that asks for a percentage.
        if not grade.score and (units := numerals.units_in(f"{self.prompts} {case.fields}")):
            counted = numerals.number(reply.spoken, units)
            grade = Grade(case, reply, counted, 1.0) if counted and self.score(counted, case) else grade
        ours, theirs = _currencies(reply.spoken), _currencies("".join(case.written))
        return grade._replace(score=0.0) if ours and theirs and ours.isdisjoint(theirs) else grade


def _currencies(text: str) -> set[str]:
    return {character for character in set(texts.normalized(text)) if unicodedata.category(character) == "Sc"}


class Label(Metric):
    has_labels = True

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__(labels)
        self._options = answers.label_options(labels) if labels else answers.letter_options()
        self.stop = Stop(f"options {self._options.names}", self._is_settled)

    def target(self, text: str) -> str:
        for label in self.labels:
            if answers.fold(label) == answers.fold(text):
                return label
        raise RowError(f"the target {quoted(text, 40)} is not one of the labels")

    def read(self, reply: str) -> str | None:
        return self._options.read(texts.normalized(reply))

    def _is_settled(self, reply: str) -> bool:
        return self._options.is_settled(reply) and final_answer(reply) == reply.strip()


class Choice(Label):
    has_labels = False

    def target(self, text: str) -> str:
        if not (found := re.fullmatch(r"\(?([A-Za-z])[).]?", text)):
            raise RowError(f"the target {quoted(text, 40)} is not a letter such as B or (B)")
        return found[1].upper()


class MacroF1(Label):
    """The mean F1 over the labels that occur as targets. An unparsed reply is a miss, not an extra class."""

    def total(self, grades: Sequence[Grade]) -> float:
        score = macro_f1(list(map(truth, grades)), [grade.answer for grade in grades])
        return float(score(np.ones((1, len(grades))))[0])


def truth(grade: Grade) -> str:
    """The row's true label. Of several targets, it is the one that the model answered, or else the first."""
    return grade.answer if grade.answer and grade.score else grade.case.targets[0]


class Judged(Metric):
    """The whole reply is the answer. `Grader` replaces its score with a judge model's."""

    needs_target = False

    def score(self, answer: str, case: Case) -> float:
        return 0.0


class FromFunction(Metric):
    """`f(reply, row)` gets the reply without its thinking, and an empty one scores 0 without a call.

    A function in TRL's style gets every reply whole. A row for which it returns None counts as failed.
    """

    needs_target = False

    def __init__(self, function: UserFunction) -> None:
        super().__init__()
        self._function, self.rules = function, function.identity

    def grade(self, case: Case, reply: Reply) -> Grade:
        return self.grade_all([(case, [], reply)])[0]

    def grade_all(self, rows: Sequence[tuple[Case, Turns, Reply]]) -> list[Grade]:
        grades, rollouts = [Grade(case, reply, self.read(reply.spoken), 0.0) for case, _, reply in rows], {}
        for index, (case, messages, reply) in enumerate(rows):
            if (text := reply.text if self._function.takes_batches else grades[index].answer) is not None:
                rollouts[index] = Rollout(
                    Record(case.line, case.fields, case.file), Chat(messages, ()), None, text
                )
        skipped = f"the function {self._function.label} returned None"
        for index, found in zip(rollouts, self._function.scores(list(rollouts.values())), strict=True):
            case, reply, answer, *_ = grades[index]
            if found.value is None:
                grades[index] = failed_grade(case, reply._replace(failure=skipped))
            else:
                grades[index] = Grade(case, reply, answer, found.value, found.feedback)
        return grades


class JsonMatch(Metric):
    takes_json = True

    def target(self, text: str) -> str:
        try:
            json_values.parse(text)
        except ValueError as error:
            raise RowError(f"the target is not valid JSON ({first_line(error).partition(':')[0]})") from error
        return text

    def read(self, reply: str) -> str | None:
        return json_values.find(reply)

    def match(self, answer: str, target: str) -> float:
        return float(json_values.is_equal(json_values.parse(answer), json_values.parse(target)))


class JsonFields(JsonMatch):
    """The share of fields that are right, among those that the target or the reply has."""

    settings = ("fields",)

    def __init__(self, labels: Sequence[str] = (), fields: Sequence[str] | None = None) -> None:
        super().__init__()
        self._chosen = list(fields or ())
        self.rules = json.dumps(sorted(self._chosen))

    def target(self, text: str) -> str:
        if not isinstance(value := json_values.parse(super().target(text)), dict):
            raise RowError("the target is not a JSON object")
        for name in self._chosen:
            if not any(_is_within(path, name) for path in json_values.fields_of(value)):
                raise RowError(f"the target has no field {quoted(name, 40)}")
        return text

    def match(self, answer: str, target: str) -> float:
        ours, theirs = (json_values.fields_of(json_values.parse(text)) for text in (answer, target))
        paths = [p for p in ours | theirs if not self._chosen or any(_is_within(p, name) for name in self._chosen)]
        return fmean(p in ours and p in theirs and json_values.is_equal(ours[p], theirs[p]) for p in paths)


def _is_within(path: tuple[str, ...], name: str) -> bool:
    return f"{'.'.join(path)}.".startswith(f"{name}.")


class SchemaMatch(Metric):
    needs_target, takes_json, settings = False, True, ("json_schema",)

    def __init__(self, labels: Sequence[str] = (), *, json_schema: str | Mapping[str, Any]) -> None:
        from lmbase.tasks.structured.schemas import JsonSchema  # jsonschema is slow to import.

        super().__init__()
        try:
            self._schema = JsonSchema(json_schema)
        except ValueError as error:
            raise SettingError("json_schema", f"is not a usable JSON Schema: {error}.") from error
        self.rules = self.content = self._schema.text

    def read(self, reply: str) -> str | None:
        return json_values.find(reply)

    def score(self, answer: str, case: Case) -> float:
        return float(self._schema.accepts(json_values.parse(answer)))


class ToolCallMatch(Metric):
    """The reply must make the target's calls, and no others. The target `[]` asks for no call."""

    takes_json = True

    def target(self, text: str) -> str:
        try:
            calls = tool_calls.parse(text)
        except ValueError as error:
            raise RowError(
                f"the target is not a valid tool call ({first_line(error).partition(':')[0]})"
            ) from error
        if not calls and text != NO_CALL:
            raise RowError('the target is not a tool call such as {"name": "f", "arguments": {"x": 1}}, or []')
        return text

    def read(self, reply: str) -> str | None:
        try:
            return reply if tool_calls.parse(reply) else NO_CALL if reply else None
        except ValueError:
            return None

    def match(self, answer: str, target: str) -> float:
        return float(tool_calls.are_same(tool_calls.parse(answer), tool_calls.parse(target)))

    def grade(self, case: Case, reply: Reply) -> Grade:
        grade = super().grade(case, reply)
        # A call may be in unknown markup, or may have been about to come.
        is_unread = grade.answer == NO_CALL and (reply.cut_off or not grade.score)
        return Grade(case, reply, None, 0.0) if is_unread else grade


class RegexMatch(Metric):
    """`pattern` extracts the answer, which is right if there is no target. Without it, targets are patterns."""

    settings = ("pattern",)

    def __init__(self, labels: Sequence[str] = (), pattern: str | None = None) -> None:
        super().__init__()
        self._pattern, self.rules, self.needs_target = pattern, pattern or "", not pattern

    def target(self, text: str) -> str:
        try:
            patterns.compiled(self._pattern or text)
        except ValueError as error:
            raise RowError(f"the target is not a usable regular expression ({error})") from error
        return text

    def read(self, reply: str) -> str | None:
        if not (self._pattern and reply):
            return reply or None
        found = patterns.last_match(self._pattern, reply)
        return next(text for text in (*found.groups(), found[0]) if text is not None) if found else None

    def score(self, answer: str, case: Case) -> float:
        return super().score(answer, case) if case.targets else 1.0

    def match(self, answer: str, target: str) -> float:
        return float(texts.is_same(answer, target) if self._pattern else bool(patterns.last_match(target, answer)))


TASK_METRICS: dict[str, type[Metric]] = {
    "label": Label,
    "choice": Choice,
    "number": Number,
    "exact": Exact,
    "macro_f1": MacroF1,
    "token_f1": TokenF1,
    "judge": Judged,
    "strict": Strict,
    "json": JsonMatch,
    "json_fields": JsonFields,
    "json_schema": SchemaMatch,
    "tool_call": ToolCallMatch,
    "regex": RegexMatch,
}


def guess_metric(targets: Sequence[str]) -> str:
    """The metric that suits most of the targets. Rows with other targets are later dropped and listed."""

    def mostly(test: Callable[[str], object], share: float = 0.5) -> bool:
        return sum(bool(test(target)) for target in targets) > share * len(targets)

    def any_is(pattern: str) -> bool:
        return any(re.fullmatch(pattern, target) for target in targets)

    # If other targets are mixed in with these, `exact` grades them all, and it too compares JSON as JSON.
    if mostly(tool_calls.is_call) and mostly(lambda t: t == NO_CALL or tool_calls.is_call(t), 1 - MAX_DROPPED):
        return "tool_call"
    if mostly(json_values.is_container) and all(map(json_values.is_json, targets)):
        return "json"
    distinct = len(set(map(answers.fold, targets)))
    if mostly(re.compile(r"\([A-Z]\)|[A-Z]").fullmatch) and not any_is(r"[A-Z][-+#]+"):  # not grades, such as B+
        return "choice"
    # Codes such as 007 and lists such as 1,2,3 are not quantities.
    is_numeric = mostly(lambda target: numerals.is_number(target) or "\n####" in target)
    if is_numeric and not any_is(r"0\d+|\d+(,\d\d?){2,}"):
        is_rating = 2 <= distinct <= min(_MAX_RATING_STEPS, len(targets) // 4) and all(map(str.isdigit, targets))
        return "label" if is_rating else "number"
    is_closed_set = 2 <= distinct <= min(_MAX_GUESSED_LABELS, len(targets) // 2)
    return "label" if is_closed_set and _can_be_labels(set(targets)) else "exact"


def _can_be_labels(targets: set[str]) -> bool:
    """A label is found inside a longer reply and in any letter case, which would accept wrong code and units."""
    if any(
        texts.is_code(target) and not re.fullmatch(r"[<>=]*[\w$%+-]+|[\w &,/-]+", target) for target in targets
    ):
        return False
    spellings = Counter(spelling.lower() for spelling in set(map(answers.plain, targets)))
    return not any(spellings[answers.fold(target)] > 1 and texts.has_cased_symbol(target) for target in targets)
