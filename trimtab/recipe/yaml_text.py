"""YAML 1.2 to plain data and back, remembering the line of every key."""

import io
import re
import warnings
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SequenceNode
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning, YAMLError
from ruamel.yaml.representer import RoundTripRepresenter, SafeRepresenter

from lmbase.errors import InputError, first_line, quoted

Key = tuple[str, ...]
MAX_CHARACTERS, MAX_VALUES, MAX_DEPTH = 100_000, 10_000, 16
_TYPED = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}
_TEXT = {f"tag:yaml.org,2002:{name}" for name in ("str", "timestamp", "merge", "value")}
_CONTAINERS = {"tag:yaml.org,2002:map", "tag:yaml.org,2002:seq"}


def parse(text: str, source: str) -> tuple[Any, dict[Key, int]]:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{source} is over {MAX_CHARACTERS:,} characters, too long for a recipe.")
    yaml = YAML(typ="safe", pure=True)
    lines: dict[Key, int] = {}
    count = 0

    def fail(node: Node, problem: str) -> InputError:
        return InputError(f"{source}, line {node.start_mark.line + 1}: {problem}")

    def scalar(node: Node) -> Any:
        if str(node.tag) in _TEXT:  # In JSON, an emoji may be written as two surrogate escapes.
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        try:
            return yaml.constructor.construct_object(node)
        except (ValueError, LookupError) as error:
            kind = str(node.tag).rpartition(":")[2]
            raise fail(
                node, f"{quoted(node.value, 40)} is not a valid {kind}. Fix the value, or remove its tag."
            ) from error

    def convert(node: Node, key: Key) -> Any:
        nonlocal count
        if (count := count + 1) > MAX_VALUES or len(key) > MAX_DEPTH:
            raise fail(
                node,
                f"with aliases expanded, the recipe has over {MAX_VALUES:,} values or {MAX_DEPTH} levels.",
            )
        if str(node.tag) not in _TYPED | _TEXT | _CONTAINERS:
            raise fail(node, f"the tag {node.tag} is not allowed. A recipe is plain data.")
        if isinstance(node, SequenceNode):
            return [convert(item, (*key, str(index))) for index, item in enumerate(node.value)]
        if not isinstance(node, MappingNode):
            return scalar(node)
        mapping = {}
        for name_node, value in node.value:
            if not isinstance(name := name_node.value, str):
                raise fail(name_node, "a key must be a plain name. Put text that has braces in quotes.")
            if name in mapping:
                raise fail(name_node, f"`{name}` is already set on line {lines[*key, name]}. Keep one.")
            if value.value == "" and not value.style and node.flow_style:
                raise fail(
                    name_node, f"`{name}` has no value. If the braces are part of a text, put it in quotes."
                )
            if value.value == "" and not value.style:
                raise fail(name_node, f"`{name}` has no value. Give it one, as in `key: value`, or remove it.")
            lines[*key, name] = name_node.start_mark.line + 1
            mapping[name] = convert(value, (*key, name))
        return mapping

    try:
        with warnings.catch_warnings(action="ignore", category=ReusedAnchorWarning):  # YAML allows it.
            root = yaml.compose(text)
        return (None if root is None else convert(root, ())), lines
    except MarkedYAMLError as error:
        where = f"{source}, line {(error.problem_mark or error.context_mark).line + 1}"
        context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise InputError(
            f"{where}: not valid YAML ({error.problem}{context}). Indent with spaces, close brackets, and "
            "put text that contains `: ` or braces in quotes."
        ) from error
    except InputError:
        raise
    # ruamel asserts the version in a `%YAML` line, and passes any escape to `chr`.
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise InputError(f"{source} is not valid YAML: {first_line(error)}") from error
    except RecursionError as error:
        raise InputError(f"{source} is nested more than {MAX_DEPTH} levels deep.") from error


class _Representer(RoundTripRepresenter):
    def represent_text(self, text: str) -> Node:
        """Outside double quotes, Unicode's own line breaks would be read back as spaces."""
        style = '"' if re.search("[\x85\u2028\u2029]", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_multi_representer(str, _Representer.represent_text)  # as for a function from Python
_Representer.add_representer(type(None), SafeRepresenter.represent_none)  # `null`, not nothing


def dump(data: Any, comments: Mapping[Key, str] | None = None) -> str:
    """Each comment follows its key's value, and is one line of our own text."""
    yaml, text = YAML(), io.StringIO()
    yaml.Representer, yaml.width = _Representer, 4096
    yaml.dump(_commented(data, comments, ()) if comments else data, text)
    return text.getvalue()


def _commented(data: Any, comments: Mapping[Key, str], key: Key) -> Any:
    if not isinstance(data, dict):
        return data
    mapping = CommentedMap({name: _commented(value, comments, (*key, name)) for name, value in data.items()})
    for name in data:
        if comment := comments.get((*key, name)):
            mapping.yaml_add_eol_comment(comment, name, column=0)
    return mapping
