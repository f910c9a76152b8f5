"""The placeholders of prompts.

In a user prompt, only a field's name in braces is one (a slot), such as `{input}`. In a system prompt, any name in
single or double braces is one, unless the braces belong to LaTeX.
"""

import re
from collections.abc import Collection, Mapping

_BRACED = re.compile(r"\{([^{}\n]{1,60})\}")
_NAME = r"[^\W\d]\w{0,59}(?:[ \xa0.-]\w{1,60}){0,7}"
# A command, a superscript or a one-letter symbol's subscript, with its arguments.
_LATEX = r"(?:\\[A-Za-z]{2,30}[*_]?(?:\[[^\]\n]{0,30}\])?|\^|\b[A-Za-z]_)(?:\{{1,2}[^{}\n]{0,200}\}{1,4})+"
_PADDED = rf"[^\S\n]{{0,9}}{_NAME}[^\S\n]{{0,9}}"
_PLACEHOLDER = re.compile(rf"{_LATEX}|(?P<found>\{{\{{{_PADDED}\}}\}}|\{{{_PADDED}\}})")


def braced(prompt: str) -> list[str]:
    return list(dict.fromkeys(name.strip().lower() for name in _BRACED.findall(prompt)))


def slots_in(prompt: str, names: Collection[str]) -> list[str]:
    return [name for name in braced(prompt) if name in names]


def fill(prompt: str, values: Mapping[str, str]) -> str:
    """Fills all placeholders in one pass, so that a value that itself contains `{input}` is left as it is."""
    return _BRACED.sub(lambda found: values.get(found[1].strip().lower(), found[0]), prompt)


def placeholders(text: str) -> list[str]:
    """Every placeholder of a system prompt as it is written, `{name}` or `{{ name }}`, in order, with repeats."""
    return list(filter(None, _PLACEHOLDER.findall(text)))


def name_of(placeholder: str) -> str:
    return " ".join(placeholder.strip("{}").split()).lower()


def fill_system(text: str, values: Mapping[str, str]) -> str:
    """Like `fill`, for a system prompt."""
    return _PLACEHOLDER.sub(lambda m: values.get(name_of(m[0]), m[0]) if m["found"] else m[0], text)
