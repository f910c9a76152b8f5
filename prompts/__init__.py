"""MetaSPO: one system prompt that helps on tasks it has never seen, and a user prompt for each task."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lmbase.tasks.task import Task
    from prompts.metaspo import MetaSPO

__all__ = ["MetaSPO", "Task"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("prompts.metaspo"), name)
