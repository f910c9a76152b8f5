"""Checks that an export is the trained model: the same prompt tokens, and the same logits on a few probe texts."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from align.export.plan import ExportPlan
from lmbase.data.messages import turn
from lmbase.data.rows import Ids
from lmbase.data.templates import Template
from lmbase.errors import InputError, RowError, TrainingError
from lmbase.models import halo, layers
from lmbase.models.hub import ModelSource
from lmbase.models.loading import context_length, load_config
from lmbase.models.streamed import StreamedModel
from lmbase.patching import patched
from lmbase.runs import ROW_RESULTS, read_lines

log = logging.getLogger(__name__)
_CPU, _PROBES, _PROBE_TOKENS = torch.device("cpu"), 4, 128
_EXAMPLE = {"prompt": "Why is the sky blue by day and red at dusk?", "expected": "Air scatters short waves most."}
# The largest KL per token that rounding alone can explain.
_TOLERANCE = {"float32": 1e-5, "float16": 0.02, "bfloat16": 0.02}
_ROUNDED_AWAY = 0.25


def probes(plan: ExportPlan, template: Template) -> list[Ids]:
    """The texts to compare logits on: held-out rows, if the run has any, and one fixed example."""
    longest = min(_PROBE_TOKENS, context_length(load_config(plan.source)) or _PROBE_TOKENS)
    found = []
    for row in [*read_lines(plan.run, ROW_RESULTS)[: _PROBES - 1], _EXAMPLE]:
        turns = [turn("user", row["prompt"]), turn("assistant", row.get("expected", row.get("rejected", "")))]
        text = template.opening(f"{row['prompt']} {row.get('expected', '')}")
        ids = template.encode_chat(turns, to_answer=False) if template.is_native else template.encode(text)
        found.append(ids[-longest:])
    return found


def check_positions(exported: ModelSource, trained: ModelSource) -> None:
    """The probes are too short to show a wrong scaling of long contexts."""
    ours, theirs = (
        getattr(load_config(own).get_text_config(), "rope_parameters", None) for own in (exported, trained)
    )
    if ours != theirs:
        raise TrainingError(f"The export's RoPE settings read back as {ours}, not {theirs}, so it was not kept.")


def check_template(exported: Template, trained: Template, system: str | None) -> None:
    asked = [turn("user", _EXAMPLE["prompt"])]
    try:
        expected = trained.encode_chat([turn("system", system), *asked] if system else asked)
    except RowError as error:
        raise InputError(f"The system prompt cannot be built into the chat template: {error}.") from error
    if expected.tolist() != exported.encode_chat(asked).tolist():
        raise InputError(
            "The exported chat template gives other tokens than the one used in training."
            + " Remove any special token from the system prompt." * bool(system)
        )


def under_halo(plan: ExportPlan, probes: Sequence[Ids]) -> Tensor:
    assert plan.halo
    streamed = StreamedModel(replace(plan.source, quant=None))
    with patched(logging.getLogger("quant.convert"), disabled=True):  # Its warnings are about training.
        towers = layers.towers(streamed.model)
        try:
            halo.convert(streamed.model, plan.halo, _CPU, towers=towers)
        except InputError:  # The run's kernel needs other hardware.
            halo.convert(streamed.model, replace(plan.halo, kernel="plain"), _CPU, towers=towers)
    return streamed.logits(probes)


def distance(trained: Tensor, exported: Tensor) -> dict[str, Any]:
    ours, theirs = trained.double().log_softmax(-1), exported.double().log_softmax(-1)
    return {
        "tokens": len(trained),
        "largest_logit_gap": float((trained - exported).abs().max()),
        "kl": max(float((ours.exp() * (ours - theirs)).sum(-1).mean()), 0.0),
        "same_top_token": float((trained.argmax(-1) == exported.argmax(-1)).double().mean()),
    }


def verified(trained: Tensor, exported: Tensor, start: Tensor | None, dtype: str) -> dict[str, Any]:
    found = distance(trained, exported)
    if not found["kl"] <= _TOLERANCE[dtype] or not exported.isfinite().all():
        fix = "Export in float32." if dtype != "float32" else "Serve the run's adapter with its base instead."
        raise TrainingError(
            f"The export's KL from the trained model is {found['kl']:.2g} per token, so it was not kept. {fix}"
        )
    if start is not None:
        found["adapter_kl"] = distance(trained, start)["kl"]
        if dtype != "float32" and found["kl"] > _ROUNDED_AWAY * found["adapter_kl"]:
            log.warning(
                f"Rounding to {dtype} moves the model by a KL of {found['kl']:.2g} per token, and training "
                f"moved it by only {found['adapter_kl']:.2g}. Export in float32 to keep what it learned."
            )
    return found
