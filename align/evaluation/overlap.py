"""The prompts that a training run learned from, kept as digests so that an evaluation can point them out."""

import numpy as np

from lmbase.data.cache.rows import CachedRows
from lmbase.runs import Run, RunWriter, run_of_model

_FILE = "trained_prompts.txt"


def keep_prompts(folder: RunWriter, rows: CachedRows) -> None:
    folder.write(_FILE, "".join(f"{key:016x}\n" for key in np.unique(rows.column("trained_prompt")).tolist()))


def trained_prompts(run: Run | None) -> set[str] | None:
    """None where it is not known what the model was trained on."""
    if run is None or not (file := run.path / _FILE).exists():
        return None
    return set(file.read_text(encoding="utf-8").split())


def inherited_overlap(model: str, held_out: CachedRows) -> list[str]:
    """A sentence, if the run that training starts from was trained on prompts that are held out now."""
    prompts = trained_prompts(run_of_model(model)) or ()
    count = sum(f"{key:016x}" in prompts for key in held_out.column("trained_prompt").tolist()) if prompts else 0
    sentence = (
        f"{model} was trained on the prompts of {count} of the {len(held_out)} held-out rows, so their metrics "
        "are optimistic. Give both recipes the same `data.eval`"
    )
    return [sentence] if count else []
