"""From an answer to the training rows behind it: AirRep (arXiv 2505.18513), and the baselines it must beat."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attribution.airrep import AirRep
    from attribution.attributor import Attributor

__all__ = ["AirRep", "Attributor"]
_HOMES = {"AirRep": "attribution.airrep", "Attributor": "attribution.attributor"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
