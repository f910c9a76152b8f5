"""TR-DPO (arXiv 2404.09656): a reference model that follows the policy."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors.torch import load_model, save_model
from trl import SyncRefModelCallback

from lmbase.errors import InputError
from quant.linear import arithmetic

_FILE = "reference.safetensors"


class ReferenceSync(SyncRefModelCallback):
    """Checkpoints hold the reference too, so that a resumed run goes on as an unbroken one would."""

    def __init__(self, model: Any, ref_model: Any) -> None:
        models = [model] if ref_model is None else [model, ref_model]
        if any(isinstance(m, PeftModel) or arithmetic(m) or getattr(m, "hf_quantizer", None) for m in models):
            raise InputError(
                "`sync_ref_model` averages the weights of two models, which an adapter's factors and quantized "
                "weights do not allow. Remove it, or use models without an adapter or quantization."
            )
        super().__init__(deepcopy(model) if ref_model is None else ref_model, None)

    def save(self, checkpoint: Path) -> None:
        save_model(self.ref_model, str(checkpoint / _FILE))

    def load(self, checkpoint: Path) -> None:
        """A checkpoint of a run that did not sync has none, and its reference is still the first one."""
        if (checkpoint / _FILE).exists():
            load_model(self.ref_model, checkpoint / _FILE)
