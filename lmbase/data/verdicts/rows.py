"""Decides from a file's first rows which of its fields are verdicts, and then reads each row's."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from lmbase.data.layouts import Layout
from lmbase.data.records import Fields
from lmbase.data.rows import COMPLETIONS
from lmbase.data.verdicts import spellings
from lmbase.data.verdicts.spellings import Evidence, UnreadableVerdict, field_name, meaning, spelling
from lmbase.errors import quoted

_CLASSES = ({"yes", "no"}, {"positive", "negative"})  # the usual answers of a task with two classes


class FileVerdicts:
    def __init__(
        self, rows: Sequence[Fields], layout: Layout, content: Collection[str], named: str | None
    ) -> None:
        """`content` are the fields of the example itself. `named` is `data.columns.label`, if that is set."""
        self._layout, self._content, self._named = layout, content, named
        seen: dict[str, list[tuple[Any, Fields]]] = {}
        for row in rows:
            for name, value in self._other_fields(row):
                seen.setdefault(name, []).append((value, row))
        self.read: set[str] = set()
        self._doubted: set[str] = set()  # They are not read, but a value that may be bad stops the run.
        self._seen = set(seen)
        for name, own in seen.items():
            values = [value for value, _ in own]
            if named:
                self.read.add(name)
            elif self._is_verdict(name, values):
                answers = [_answer_of(row, layout) for _, row in own]
                if not _is_repeated(name, values, answers):
                    is_doubted = spellings.is_guess(name) or _agrees(name, values, answers)
                    (self._doubted if is_doubted else self.read).add(name)

    @property
    def identity(self) -> list[list[str]]:
        return [sorted(self.read), sorted(self._doubted)]

    @property
    def passed_over(self) -> list[str]:
        """The fields that are named like a verdict, and turned out to have another use."""
        return sorted(name for name in self._seen - self.read - self._doubted if not spellings.is_guess(name))

    def _other_fields(self, row: Fields) -> Iterator[tuple[str, Any]]:
        if self._named and not spellings.is_blank(row.get("label")):
            yield "label", row["label"]
        elif not self._named and self._layout.kind == COMPLETIONS:
            yield from spellings.filled({name: row[name] for name in sorted(row.keys() - self._content)})

    def _is_verdict(self, name: str, values: Sequence[Any]) -> bool:
        if self._layout.needs == ("text",) and name != "kto_tag":
            # A document's label is its class, and its stars or rating are what it is about.
            is_plain = all(meaning(value) is not None and not spellings.is_number(value) for value in values)
            return is_plain and field_name(name).evidence == Evidence.CERTAIN
        return spellings.is_verdict(name, values)

    def of(self, row: Fields) -> tuple[str, bool] | None:
        """The field that marks the row's one answer, and whether as good. One bad mark outweighs any others."""
        marks, doubt = [], None
        for name, value in self._other_fields(row):
            is_late = name not in self._seen and self._is_verdict(name, [value])
            if self._named:
                marks.append((self._named, spellings.is_good(self._named, value, "Or leave it blank.")))
            elif name in self.read or (is_late and not spellings.is_guess(name)):
                marks.append((name, spellings.is_good(name, value, _how_to_ignore(name, row))))
            elif (is_late or name in self._doubted) and spellings.may_be_bad(name, value):
                # `data.columns` can name only a field of the first rows, and none inside an object.
                can_be_named = name in row and not is_late
                how = f"set `data.columns.label: {name}`" if can_be_named else "add `thumbs_up: false` to the row"
                doubt = f"`{name}` is {quoted(value, 40)}, which may mark the answer as a bad one. If it does, "
                doubt += f"{how}. {_how_to_ignore(name, row)}"
        if doubt and all(is_good for _, is_good in marks):
            raise UnreadableVerdict(doubt)
        return min(marks, key=lambda mark: mark[1], default=None)


def is_class(name: str, rows: Sequence[Fields], layout: Layout) -> bool:
    """Whether the field seems to be what each answer has to name, as in a sentiment data set."""
    own = [row for row in rows if not spellings.is_blank(row.get(name))]
    values, answers = [row[name] for row in own], [_answer_of(row, layout) for row in own]
    return bool(own) and (_is_repeated(name, values, answers) or _agrees(name, values, answers))


def _how_to_ignore(name: str, row: Fields) -> str:
    field = name if name in row else name.partition(".")[0]  # A flattened export has dots in its own names.
    return f"To train on every row whatever it says, set `data.columns.ignore: [{field}]`."


def _answer_of(row: Fields, layout: Layout) -> list[str]:
    """The words of the row's last answer."""
    answer = row.get(layout.needs[-1])
    if isinstance(answer, list) and answer and isinstance(last := answer[-1], dict):
        answer = last.get("content", last.get("value"))
    return re.findall(r"[\w-]+", str(answer).casefold())


def _is_repeated(name: str, values: Sequence[Any], answers: Sequence[list[str]]) -> bool:
    """Whether each answer repeats the field, which is then the class that the model should name."""
    classes = list(map(spelling, values))
    # "Yes, it is." repeats a `label` of "yes". Other words, such as "good" or "false", could be there by chance.
    is_named = field_name(name).evidence == Evidence.SHARED and set(classes) in _CLASSES
    return name != "kto_tag" and all(
        own in words if is_named else own and own == spelling(" ".join(words))
        for own, words in zip(classes, answers, strict=True)
    )


def _agrees(name: str, values: Sequence[Any], answers: Sequence[list[str]]) -> bool:
    """Whether the field is 1 wherever the answer is "Yes" and 0 wherever it is "No", as a class's number is."""
    openings = {"true", "false"}.union(*_CLASSES)
    said = [meaning(words[0]) if words and words[0] in openings else None for words in answers]
    is_shared = field_name(name).evidence == Evidence.SHARED
    return is_shared and set(said) == {True, False} and said == list(map(meaning, values))
