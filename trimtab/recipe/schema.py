"""Lists the keys of a recipe class, including those of its nested sections."""

from collections.abc import Iterator
from typing import Any, get_args

from pydantic.fields import FieldInfo

from lmbase.section import Place, Section
from trimtab.recipe.yaml_text import Key


def keys_of(section: type[Section], prefix: Key = ()) -> Iterator[tuple[Key, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield (*prefix, name), field
        if inner := section_in(field):
            yield from keys_of(inner, (*prefix, name))


def section_in(field: FieldInfo) -> type[Section] | None:
    return next(_sections(field.annotation), None)


def _sections(kind: Any) -> Iterator[type[Section]]:
    if isinstance(kind, type) and issubclass(kind, Section):
        yield kind
    for inner in get_args(kind):
        yield from _sections(inner)


def takes_code(field: FieldInfo) -> bool:
    """Whether the key, or an item of its list, may name a function."""
    return Place.CODE in field.metadata or _is_marked(field.annotation)


def _is_marked(kind: Any) -> bool:
    return kind is Place.CODE or any(map(_is_marked, get_args(kind)))


def unnumbered(key: Key) -> Key:
    """A key without its list indices, which is how `keys_of` gives it."""
    return tuple(part for part in key if not part.isdecimal())
