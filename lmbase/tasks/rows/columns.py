"""Which column of a task's rows holds what: the input or a conversation, the target, tools and a rubric."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lmbase.data.layouts import ALIASES
from lmbase.data.messages import Turns
from lmbase.errors import InputError, RowError, quoted, suggest
from lmbase.rewards.naming import is_function
from lmbase.tasks import slots, targets
from lmbase.tasks.config import TaskConfig
from lmbase.tasks.rows import conversations
from lmbase.tasks.rows.tables import by_name, listed

log = logging.getLogger(__name__)
_NAMES = {
    "input": ("input", "question", "prompt", "text"),
    "target": ("target", "targets", "answer", "answers", "label", "output", "completion"),
}
_MESSAGES, _TOOLS, _SYSTEM = ((name, *ALIASES[name]) for name in ("messages", "tools", "system"))
_ALPACA = "history"
_SAMPLED = 200  # how many rows are looked at to tell what a column holds


class TaskRow(NamedTuple):
    fields: dict[str, Any]  # by lower-case name. A conversation adds `input`, `system` and the target.
    turns: Turns  # empty unless the row is a conversation
    answer: str = ""  # the words of the assistant turn that gave the target


class TaskColumns:
    """With `is_plain`, there are only inputs and targets, as in the first release."""

    def __init__(self, config: TaskConfig, given: Sequence[Any], *, is_plain: bool) -> None:
        self._config, rows = config, list(map(by_name, given))
        self.names = list(dict.fromkeys(key for row in rows for key in row))
        self.input, self.target = self._field("input"), self._field("target")
        # The column that holds the conversation, and the one that holds the target, which may be the same.
        self.conversation = None if is_plain else self._find_conversation(rows[:_SAMPLED])
        self.target_source = self.target or self.conversation
        if self.conversation:
            self.input, self.target = "input", "target" if self.target_source == self.conversation else self.target
        self.slots = self._find_slots()
        free = [] if is_plain else [name for name in self.names if name not in {*self.slots.values(), self.target}]
        with_tools = (n for n in _TOOLS if n in free and any(conversations.has_tools(row.get(n)) for row in rows))
        self.tools = next(with_tools, None)
        self.rubric = "rubric" if "rubric" in free and not is_function(config.metric) else None

    @property
    def fields(self) -> dict[str, str]:
        """Maps each name that a placeholder can have to its field."""
        known = dict.fromkeys(("input", "question"), self.input) if self.input else {}
        known |= {field: field for field in self.names if field != "input" or not self.input}
        return known | ({"system": "system"} if self.conversation else {})

    def reveals_target(self, field: str) -> bool:
        return field == self.target or (field == self.target_source and field != self.input)

    def read(self, given: Any) -> TaskRow:
        if not isinstance(given, Mapping):
            raise RowError("the row has no named fields")
        row = by_name(given)
        if not self.conversation:
            return TaskRow(row, [])
        value = conversations.alpaca_turns(row) if self.conversation == _ALPACA else row.get(self.conversation)
        system, turns, answer = conversations.read_conversation(value)
        assert self.target
        if self.target_source != self.conversation:
            is_turn = conversations.is_conversation(row.get(self.target), "assistant")
            answer = conversations.turns_in(row[self.target])[-1:] if is_turn else []
        if answer or self.target_source == self.conversation:
            row[self.target] = conversations.target_of(answer)
        row["system"] = system or next(filter(None, (targets.text_of(row.get(name)) for name in _SYSTEM)), "")
        row["input"] = turns[conversations.last_user_turn(turns)]["content"]
        return TaskRow(row, turns, conversations.target_of(answer))

    def read_example(self, given: Any) -> TaskRow:
        """An example may be a plain input and target under their usual names, whatever the rows are."""
        row = by_name(given)
        if not row or self.conversation in row:
            return self.read(given)
        for role, field in (("input", self.input), ("target", self.target)):
            if field and field not in row and (name := next((name for name in _NAMES[role] if name in row), None)):
                row[field] = row[name]
        return TaskRow(row, [])

    def _error(self, problem: str) -> InputError:
        return InputError(f"Task {self._config.name}: {problem}")

    def _field(self, role: Any) -> str | None:
        columns = self._config.columns
        if role not in columns:
            taken = {field.strip().lower() for field in columns.values()}
            return next((name for name in _NAMES[role] if name in self.names and name not in taken), None)
        if (field := columns[role].strip().lower()) not in self.names:
            raise self._error(
                f"`columns` names the field {columns[role]}, but the rows have: {listed(self.names)}."
            )
        return field

    def _find_conversation(self, rows: Sequence[Mapping[str, Any]]) -> str | None:
        """Rows that make a whole task without their conversation, such as a `prompt` and a `target`, are that."""
        config = self._config
        named = {name for prompt in config.prompts for name in slots.braced(prompt)}
        if not named & {"input", "question"} or named & {*_MESSAGES, "instruction", _ALPACA} & {*self.names}:
            return None
        if self.input and any(conversations.is_conversation(row.get(self.input)) for row in rows):
            return self.input
        if "input" in config.columns:
            return self.input if self.input in _MESSAGES else None
        if {"instruction", _ALPACA} <= {*self.names}:
            return _ALPACA
        needs_no_target = is_function(config.metric) or config.rubric or config.json_schema or config.pattern
        if self.input and (self.target not in (None, *_MESSAGES) or needs_no_target):
            return None
        return next((name for name in _MESSAGES if name in self.names), None)

    def _find_slots(self) -> dict[str, str]:
        """Maps each placeholder of the user prompts to the field that fills it."""
        known, task, wanted = self.fields, self._config.name, []
        for prompt in self._config.prompts:
            found = slots.slots_in(prompt, known)
            if leak := [name for name in found if self.reveals_target(known[name])]:
                raise self._error(f"the prompt {quoted(prompt, 60)} reveals the target. Remove {{{leak[0]}}}.")
            if not found and not self.input and not {*_MESSAGES} & {*self.names}:
                raise self._error(
                    f"the rows have no `input` field. They have: {listed(self.names)}. Choose one with "
                    "`columns: {input: NAME}`, or put field names in braces in the prompt."
                )
            if not found:
                raise self._error(f"the prompt {quoted(prompt, 60)} has no placeholder. Put {{input}} in it.")
            for name in set(slots.braced(prompt)) - set(found):
                if hint := suggest(name, known):
                    log.warning(f"Task {task}: {{{name}}} is not a field, so it is sent as plain text.{hint}")
            if odd := re.search(r"\\n|\{\{\w+\}\}", prompt):
                log.warning(
                    f"Task {task}: the prompt's {odd[0]} will keep its backslash or outer braces. Write "
                    "placeholders with single braces. In YAML, \\n is a line break only inside double quotes."
                )
            wanted.append({known[name] for name in found})
        if any(other != wanted[0] for other in wanted):
            raise self._error("its prompts have different placeholders. Use the same ones in every prompt.")
        return {name: field for name, field in known.items() if field in wanted[0]}
