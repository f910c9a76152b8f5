"""Fine-tuning: SFT and Bregman preference optimization on the packed scoring core."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from align.arguments import BPOConfig
    from align.bpo import BPOTrainer
    from align.halo import HaloTrainer
    from align.losses import bregman_loss
    from align.optimizers.koala import Koala
    from align.optimizers.preconditioned import PreconditionedSGD
    from align.optimizers.stability import StabSGD

__all__ = ["BPOConfig", "BPOTrainer", "HaloTrainer", "Koala", "PreconditionedSGD", "StabSGD", "bregman_loss"]
_HOMES = {
    "Koala": "align.optimizers.koala",
    "PreconditionedSGD": "align.optimizers.preconditioned",
    "StabSGD": "align.optimizers.stability",
    "BPOConfig": "align.arguments",
    "BPOTrainer": "align.bpo",
    "HaloTrainer": "align.halo",
    "bregman_loss": "align.losses",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
