"""TR-DPO (arXiv 2404.09656): a reference model that follows the policy."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from transformers import TrainerCallback

_FILE = "reference.safetensors"


class ReferenceSync(TrainerCallback):
    """Checkpoints hold the reference too, so that a resumed run goes on as an unbroken one would."""

    def __init__(self, ref_model: Any) -> None:
        self._ref_model = ref_model

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            for theirs, ours in zip(self._ref_model.parameters(), model.parameters(), strict=True):
                theirs.lerp_(ours.to(theirs), args.ref_model_mixup_alpha)

    def save(self, checkpoint: Path) -> None:
        save_model(self._ref_model, str(checkpoint / _FILE))

    def load(self, checkpoint: Path) -> None:
        """A checkpoint of a run that did not sync has none, and its reference is still the first one."""
        if (checkpoint / _FILE).exists():
            load_model(self._ref_model, checkpoint / _FILE)
