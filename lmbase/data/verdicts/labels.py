"""The labels of `task: kto`: which field of a file holds them, and whether each means good or bad.

Every row is looked at, and not only the first ones. In a log, few answers are rated, and a single -1 far down
changes what the zeros before it mean. A key of the assistant's messages is a field too: `messages.rating`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from lmbase.data.layouts import ALIASES, PROMPT_FIELDS
from lmbase.data.messages import Chat, Example
from lmbase.data.records import Fields, Record, field_key
from lmbase.data.verdicts import spellings
from lmbase.data.verdicts.spellings import UnreadableVerdict, as_number, field_name, meaning, spelling
from lmbase.data.verdicts.turns import notes_in, notes_on
from lmbase.errors import InputError, LeftOut, quoted, suggest

_RATING, _UNKNOWN = "<rating>", "<unknown>"  # stand for any number but -1, 0 and 1, and for any unknown word
_SIGNS = {"-1": -1, "0": 0, "1": 1}
_OWN_NAMES = ("label", "kto_tag")
_OPPOSITES = {name: name.replace("up", "down") for name in ("thumbs_up", "thumbsup", "thumbs up", "upvoted")}
_OPPOSITES |= {"like": "dislike", "liked": "disliked", "helpful": "unhelpful", "good": "bad"}
_TURNS = "messages"
_TEXTS = {*PROMPT_FIELDS, "input", "completion", "output", *ALIASES["completion"]}  # JSON in them is no label
_LATER = "the turns after its last rated answer are left out"
_EARLIER = "only its last rated answer is used (to use an earlier one too, add a row that ends with it)"


class _Seen(NamedTuple):
    line: int
    value: Any

    def __str__(self) -> str:
        return f"{quoted(self.value, 40)} (line {self.line})"


Values = dict[str, _Seen]  # the first row with each spelling


class FileLabels:
    def __init__(
        self,
        file: str,
        records: Iterable[Record],
        named: str,
        taken: Collection[str],
        threshold: float | None,
        mapping: Callable[[Fields], Fields],
    ) -> None:
        """`named` is `data.columns.label`, or empty. `taken` are all the fields that `data.columns` names."""
        self._file, self.named, self._taken, self._threshold = file, named, set(taken), threshold
        self._mapping = mapping
        self._fields: dict[str, Values] = {}
        self._on_turns: set[str] = set()
        self._opposites: dict[str, str] = {}
        self._likely: str | None = None
        for record in records:
            for name, value in self._possible_labels(record.fields) if isinstance(record.fields, dict) else ():
                self._fields.setdefault(name, {}).setdefault(_kind_of(value), _Seen(record.line, value))
        self.field: str | None = None
        self.doubts: list[str] = []

    def _possible_labels(self, raw: Fields) -> Iterator[tuple[str, Any]]:
        yield from self._among(raw, "")
        for notes in notes_in(self._mapping(raw)):
            for name, value in self._among(notes, f"{_TURNS}."):
                self._on_turns.add(name)
                yield name, value

    def _among(self, fields: Fields, prefix: str) -> Iterator[tuple[str, Any]]:
        row, named = self._with_thumbs_joined(fields, prefix), field_key(self.named)
        if not named:
            others = {name: row[name] for name in row if prefix + name not in self._taken and name not in _TEXTS}
            own = spellings.filled(others, prefix)
            yield from ((name, value) for name, value in own if not spellings.is_guess(name))
        elif not named.startswith(prefix):
            return
        elif (inner := named.removeprefix(prefix)) in row:
            yield from () if spellings.is_blank(row[inner]) else [(named, row[inner])]
        elif (outer := inner.partition(".")[0]) in row:
            yield from (found for found in spellings.filled({outer: row[outer]}, prefix) if found[0] == named)

    def _with_thumbs_joined(self, fields: Fields, prefix: str) -> Fields:
        row = {field_key(str(name)): value for name, value in fields.items()}
        for name in _OPPOSITES.keys() & row.keys():
            if (other := _OPPOSITES[name]) in row and prefix + other not in self._taken:
                row[name], self._opposites[prefix + name] = _either(row[name], row.pop(other)), prefix + other
        for name, value in row.items() if prefix.count(".") < 2 else ():
            if inner := spellings.as_object(value):
                row[name] = self._with_thumbs_joined(inner, f"{prefix}{name}.")
        return row

    def choose_field(self, first_rows: Sequence[Fields]) -> None:
        """Then checks all its values."""
        fields = self._fields
        names = plausible = [name for name in fields if fields[name].keys() != {_UNKNOWN}] or list(fields)
        for wanted in ({_RATING, *_SIGNS}, {_RATING}) if self._threshold is not None else ():
            names = [name for name in names if fields[name].keys() & wanted] or names
        names = [name for name in _OWN_NAMES if name in names][:1] or names
        if len(names) > 1:
            raise InputError(
                f"{self._file} has several fields that could hold the labels: {', '.join(map(repr, names[:5]))}. "
                f"Name one, as in `data.columns.label: {names[0]}`."
            )
        if not names:
            self._likely = likely_label_beside_answers(first_rows)
            self.doubts.append(f"{self._file} has no labels, so none of its rows is used")
            return
        [self.field] = names
        self._check(self.field, fields[self.field])
        self.doubts += [
            f"the labels are read from `{self.field}`; to read `{name}` instead, name it in `data.columns.label`"
            for name in plausible
            if name != self.field
        ]

    @property
    def read(self) -> set[str]:
        return {self.field, self._opposites.get(self.field, self.field)} if self.field else set()

    def _check(self, name: str, values: Values) -> None:
        for line, value in values.values():
            try:
                self._is_good(name, value)
            except UnreadableVerdict as error:
                raise InputError(f"{self._file}, line {line}: {error}") from None
        if self._threshold is None:
            if other := _rival_of_zero(values):
                raise InputError(
                    f"{self._file}: `{name}` has both {values['0']} and {other}, so 0 could mean bad, neutral or "
                    "unrated. Leave those labels blank to drop the rows. Or set `data.label_threshold` to 1 to "
                    "count 0 as bad, or to 0 to count it as good."
                )
            return
        if self._threshold > 1 and "1" in values and _RATING not in values:
            found = f"`{name}` has no number above 1, so `data.label_threshold: {self._threshold:g}` makes 1 bad"
            if values.keys() & {"0", "-1"}:
                raise InputError(
                    f"{self._file}: {found} too. Remove the key, or write these labels as true or false."
                )
            self.doubts.append(f"in {self._file}, {found}")
        if field_name(name).is_inverted and self.uses_threshold:
            self.doubts.append(f"a high `{name}` counts as good, although its name suggests the opposite")

    @property
    def uses_threshold(self) -> bool:
        """Whether the labels would be different, or unreadable, without it."""
        if self._threshold is None or not self.field:
            return False
        values, is_inverted = self._fields[self.field], field_name(self.field).is_inverted
        signs = (sign for own, sign in _SIGNS.items() if own in values)
        differs = any((sign >= self._threshold) != ((sign > 0) != is_inverted) for sign in signs)
        return differs or _RATING in values or bool(_rival_of_zero(values))

    @property
    def identity(self) -> list[Any]:
        return [self.field, self._threshold]

    @property
    def description(self) -> str:
        """Where the labels come from, for the data report."""
        if self.uses_threshold:
            return f"`{self.field}` (good from {self._threshold:g} up)"
        return f"`{self.field}`" + " (true means bad)" * field_name(self.field or "").is_inverted

    def of(self, raw: Fields) -> bool:
        """Whether the row's answer is good."""
        return self._last(self._possible_labels(raw))

    def _last(self, possible: Iterable[tuple[str, Any]]) -> bool:
        if self.field and (values := [value for name, value in possible if name == self.field]):
            return self._is_good(self.field, values[-1])
        raise LeftOut(
            f"it is unrated: `{self.field}` says neither good nor bad" if self.field else "its file has no labels"
        )

    def at_rated_turn(self, example: Example) -> Example:
        """Where the labels are on messages, the conversation ends with the last one that has a label."""
        if self.field not in self._on_turns or not isinstance(example, Chat):
            return example
        turns = example.prompt + example.answers[0]
        found = [dict(self._among(notes_on(message), f"{_TURNS}.")) for message in turns]
        label = self._last(both for own in found for both in own.items())
        *earlier, last = (at for at, own in enumerate(found) if self.field in own)
        keys = {name.split(".")[1] for name in self.read}
        turns = [{key: value for key, value in message.items() if key not in keys} for message in turns]
        start = min(last, len(example.prompt))
        remarks = (_EARLIER,) * bool(earlier) + (_LATER,) * (last + 1 < len(turns))
        return Chat(turns[:start], (turns[start : last + 1],), labels=(label,), remarks=remarks)

    def _is_good(self, name: str, value: Any) -> bool:
        if self._threshold is not None and (rating := as_number(value)) is not None:
            return rating >= self._threshold
        said, kind = f"`{name}` is {quoted(value, 40)}", _kind_of(value)
        if name in self._opposites and kind == _UNKNOWN:
            raise UnreadableVerdict(
                f"`{name}` and `{self._opposites[name]}` are {quoted(value, 40)}. Set at most one of them to "
                "true, or name the other in `data.columns.ignore`."
            )
        other = "" if self.named else " If the labels are in another field, name it in `data.columns.label`."
        for inner, own in spellings.filled(spellings.as_object(value) or {}, f"{name}."):
            if _kind_of(own) != _UNKNOWN:
                raise UnreadableVerdict(
                    f"{said}. Name the key that holds the label, as in `data.columns.label: {inner}`."
                )
        if kind == _RATING:
            raise UnreadableVerdict(
                f"{said}, which is neither good nor bad. If these are ratings, set `data.label_threshold` to the "
                f"lowest one that counts as good.{other}"
            )
        if kind == _UNKNOWN or (self._threshold is not None and spellings.is_number(value)):
            forms = "a number" if self._threshold is not None else "true or false, 1 or 0, or up or down"
            raise UnreadableVerdict(
                f"{said}, and Trimtab cannot tell whether that means good or bad. Write it as {forms}, or leave "
                f"it blank to drop the row.{other}"
            )
        return spellings.is_good(name, value, "Or leave it blank to drop the row.")

    def missing(self, source: str, fields: Sequence[str]) -> InputError:
        """The error for a source that has no label in any row."""
        listed = ", ".join(map(repr, fields[:20]))
        outer, _, inner = field_key(self.named).partition(".")
        likely = f" Did you mean `{self._likely}`?" * bool(self._likely)
        if inner and outer in map(field_key, fields):
            return InputError(
                f"`data.columns` names {self.named!r}, but no row of {source} has a value there. `{outer}` must "
                f"be an object with the key `{inner}`. A list is not searched, unless it is the conversation."
                + likely
            )
        if self.named and field_key(self.named) not in map(field_key, fields):
            return InputError(
                f"`data.columns` names {self.named!r}, but the fields of {source} are: {listed}."
                + (suggest(self.named, fields) or likely)
            )
        blank = self.named or next((name for name in fields if not spellings.is_guess(name)), None)
        found = f"`{blank}` is blank in every row that was read" if blank else f"Its fields are: {listed}"
        return InputError(
            f"{source} has no labels that say which answers are good and which are bad. {found}. Name the field "
            f"that has them, as in `data.columns.label: {self._likely or 'FIELD'}`. If every answer is "
            "good, use `task: sft`."
        )


def likely_label(rows: Sequence[Fields]) -> str | None:
    """For advice: a field that looks like labels or ratings, whatever its name."""
    fields: dict[str, list[Any]] = {}
    for row in rows:
        for own in (row, *({_TURNS: notes} for notes in notes_in(row))):
            for name, value in spellings.filled(own):
                fields.setdefault(name, []).append(value)
    for name, values in fields.items():
        kinds = set(map(_kind_of, values))
        is_two_valued = set(map(meaning, values)) == {True, False}
        if is_two_valued or (kinds != {_UNKNOWN} and spellings.is_verdict(name, values)):
            return name
    for name, values in fields.items():  # such as `Stars (1-5)`, or a `sentiment` that may also be neutral
        is_rating = _UNKNOWN not in map(_kind_of, values) and not all(map(spellings.is_guess, name.split()))
        if is_rating or {True, False} <= {meaning(value) for value in values if as_number(value) is None}:
            return name
    return None


def likely_label_beside_answers(mapped: Sequence[Fields]) -> str | None:
    """An answer such as `positive` looks like a label, under Trimtab's name for it and under the file's own."""
    answers = [name for name in _TEXTS if all(row.get(name) in _answers_in(row) for row in mapped)]
    return likely_label([{name: row[name] for name in row if name not in answers} for row in mapped])


def _answers_in(row: Fields) -> list[Any]:
    return [None, row.get("completion"), row.get("output")]


def _either(up: Any, down: Any) -> Any:
    """One label from a field for each thumb. Where neither is set, the answer is unrated and not bad."""
    is_up, is_down = (not spellings.is_blank(value) and meaning(value) for value in (up, down))
    if None in (is_up, is_down) or (is_up and is_down):
        return f"{up} and {down}"  # It stops the run as an unknown value.
    return is_up if is_up or is_down else None


def _kind_of(value: Any) -> str:
    if (number := as_number(value)) is not None and (number not in (-1, 0, 1) or meaning(value) is None):
        return _RATING
    return _UNKNOWN if meaning(value) is None else spelling(value)


def _rival_of_zero(values: Values) -> _Seen | None:
    """Where -1 or `down` means bad, 0 is likely to mean something else. It is only another way to write false."""
    rivals = (seen for own, seen in values.items() if meaning(own) is False and own not in ("0", "false", "no"))
    return next(rivals, None) if "0" in values else None
