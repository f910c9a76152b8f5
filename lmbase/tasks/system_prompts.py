"""Decides which of a run's system prompts are templates, and what fills their placeholders in each task.

The first release sent braces as plain text. So a prompt is a template only if there is a sign of it: `variables`
is set, which reading a file also does, or one of its placeholders is or resembles a field other than the target.
"""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from lmbase.errors import InputError, suggest
from lmbase.runs import Run
from lmbase.tasks import slots, targets
from lmbase.tasks.rows.cases import SystemFields
from lmbase.tasks.rows.tables import listed
from lmbase.tasks.task import Task

log = logging.getLogger(__name__)
_RECORD_KEY = "placeholders"
_JINJA = re.compile(r"\{%[^\n]{1,80}?%\}|\{\{ ?(?:#\w|[\w.]{1,60} ?[|\[(])[^{}\n]{0,80}\}\}")  # or Handlebars


class SystemTemplates:
    """`prompts` maps the setting that gave each system prompt to its text. Creating one checks every placeholder.

    `tasks` are the given ones, with each row's value for each placeholder.
    """

    def __init__(
        self, prompts: Mapping[str, str], variables: Mapping[str, Any] | None, tasks: Sequence[Task]
    ) -> None:
        self._given = {name.strip().lower(): targets.text_of(value) for name, value in (variables or {}).items()}
        self._used: dict[str, tuple[str, str]] = {}  # for each name, its setting and how it is written there
        for key, text in prompts.items():
            found = {slots.name_of(written): written for written in slots.placeholders(text)}
            if logic := _JINJA.search(text):
                log.warning(
                    f"`{key}` has {logic[0]}, which is sent as plain text. Only names in braces are filled."
                )
            if variables is not None or any(_is_meant(name, task) for name in found for task in tasks):
                self._used = {name: (key, written) for name, written in found.items()} | self._used
            elif found:
                log.warning(
                    f"The braces in `{key}` are sent as plain text, as in {next(iter(found.values()))}. To fill "
                    "them from the rows or with fixed values, set `variables`."
                )
        # A variable whose value is its own placeholder keeps the braces as text.
        self.filled = [name for name in self._used if not _is_own_placeholder(name, self._given.get(name, ""))]
        self.variables = {name: self._given[name] for name in self.filled if name in self._given}
        self.tasks = [task.filling(self._fields_of(task)) for task in tasks]
        for task in self.tasks if any(prompts.values()) and "system" not in self.filled else ():
            if count := sum(bool(case.system) for case in task.cases):
                log.warning(
                    f"Task {task.name}: the system prompt replaces the system messages of {count:,} rows. To keep "
                    "them, put {system} in the system prompt."
                )

    def check_used(self, variables: Iterable[str] | None) -> None:
        for name in (name for name in variables or () if name.strip().lower() not in self._used):
            raise InputError(
                f"`variables.{name}` has no effect, because no system prompt has {{{name}}}."
                + (suggest(name, self._used) or " Remove it.")
            )

    def check_needs_no_rows(self, where: str) -> None:
        """For prompts that are also sent with rows that belong to no task."""
        for name in (name for name in self.filled if name not in self.variables):
            key, written = self._used[name]
            raise InputError(f"`{key}` has {written}, which the rows of {where} do not fill. {_fixes(name)}")

    @property
    def record(self) -> dict[str, Any]:
        """The entry of `run.json` from which `stored_values` reads."""
        first = {name: text for task in self.tasks[:1] for name, text in task.cases[0].variables.items()}
        of_row = {name: text for name, text in first.items() if name not in self.variables}
        return {_RECORD_KEY: {"variables": self.variables, "first_row": of_row}} if first else {}

    def _fields_of(self, task: Task) -> SystemFields:
        columns, fields = task.columns, {}
        for name in self.filled:
            key, written = self._used[name]
            field = columns.fields.get(name)
            if field and not columns.reveals_target(field):
                fields[name] = field
            elif name in self.variables:
                continue
            elif field:
                raise task.error(
                    f"{written} in `{key}` would reveal the target. Remove it, or keep the braces as text with "
                    f"{_as_text(name)}."
                )
            else:
                known = [*_usable_fields(task), *self._given]
                raise task.error(
                    f"`{key}` has the placeholder {written}, but the rows have no such field. They have: "
                    f"{listed(columns.names)}.{suggest(name, known)} {_fixes(name)}"
                )
        return SystemFields(fields, self.variables)


def stored_values(run: Run) -> tuple[dict[str, str], dict[str, str]]:
    """For the system prompt that a run found: the fixed values, and the first row's for its other placeholders."""
    stored = run.record.get(_RECORD_KEY, {})
    names = set(map(slots.name_of, slots.placeholders(run.system_prompt)))
    variables, of_row = (
        {name: text for name, text in stored.get(kind, {}).items() if name in names}
        for kind in ("variables", "first_row")
    )
    return variables, of_row


def sent_as_text(run: Run) -> dict[str, str]:
    """The `variables` that keep as text whichever braces the search did not fill, such as the optimizer's own."""
    filled = {name for values in run.record.get(_RECORD_KEY, {}).values() for name in values}
    prompts = (run.record["recipe"]["system_prompt"], run.system_prompt)
    found = {slots.name_of(written): written for text in prompts for written in slots.placeholders(text)}
    return {name: written for name, written in found.items() if name not in filled}


def _usable_fields(task: Task) -> list[str]:
    columns = task.columns
    own = [*columns.names, *(("input", "system") if columns.conversation else ())]
    return [field for field in own if not columns.reveals_target(field)]


def _is_meant(name: str, task: Task) -> bool:
    """Whether it is a field, or one with a slip of the keyboard. `suggest` takes `solution` for `question`."""
    if task.is_plain or task.columns.reveals_target(name):
        return False
    return any(
        SequenceMatcher(None, name, field).ratio() >= (0.75 if len(name) == len(field) else 0.8)
        for field in _usable_fields(task)
    )


def _is_own_placeholder(name: str, value: str) -> bool:
    return slots.placeholders(value) == [value] and slots.name_of(value) == name


def _as_text(name: str) -> str:
    return f"`variables: {{{name}: {json.dumps('{' + name + '}', ensure_ascii=False)}}}`"


def _fixes(name: str) -> str:
    return (
        f"Give it a value with `variables: {{{name}: VALUE}}`, or keep the braces as text with {_as_text(name)}."
    )
