"""A system prompt that is given as a file. Its text replaces its name, so a stored run never needs the file."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from lmbase.data.formats.readers import read_document
from lmbase.errors import InputError, quoted

log = logging.getLogger(__name__)
_FILE_NAME = re.compile(r"[^\n]{1,1000}\.(txt|md)", re.IGNORECASE)
_PLAINLY_A_PATH = re.compile(r"\S+|(\.{0,2}|~|[A-Za-z]:)[/\\].*")


def prompt_in_file(key: str, value: Any, folder: Path) -> str | None:
    """The text of the file that the setting `key` names, or None if its value is the prompt itself."""
    is_path = isinstance(value, os.PathLike)
    if not (is_path or (isinstance(value, str) and _FILE_NAME.fullmatch(value))):
        return None
    path = folder / os.path.expanduser(value)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        if not (text := read_document(path).strip()):
            raise InputError(f'`{key}` names {path}, which is empty. For no system prompt, set it to "".')
        return text
    if is_path or _PLAINLY_A_PATH.fullmatch(value):
        raise InputError(f"`{key}` names the file {path}, which does not exist. Fix the path.")
    # A prompt can end in a file's name too, as in "Always cite README.md".
    log.warning(f"There is no file {quoted(str(path), 200)}, so the value of `{key}` is the prompt itself.")
    return None
