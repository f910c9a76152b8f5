"""TR-DPO (arXiv 2404.09656): a reference model that follows the policy."""

from pathlib import Path

from safetensors.torch import load_model, save_model
from trl import SyncRefModelCallback

_FILE = "reference.safetensors"


class ReferenceSync(SyncRefModelCallback):
    """Checkpoints hold the reference too, so that a resumed run goes on as an unbroken one would."""

    def save(self, checkpoint: Path) -> None:
        save_model(self.ref_model, str(checkpoint / _FILE))

    def load(self, checkpoint: Path) -> None:
        """A checkpoint of a run that did not sync has none, and its reference is still the first one."""
        if (checkpoint / _FILE).exists():
            load_model(self.ref_model, checkpoint / _FILE)
