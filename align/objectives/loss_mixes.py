"""Which settings of the preference loss go with which values of `loss_type`."""

from collections.abc import Iterable
from typing import Any

from align.objectives.divergences import DIVERGENCES
from align.objectives.loss_types import F_DIVERGENCE, LOSS_TYPES, SMOOTHING
from lmbase.errors import quoted, suggest
from lmbase.section import SettingError

# `sft` has no rewards, so it can be mixed with the others under any f-divergence.
TAKE_F_DIVERGENCE = [name for name, own in LOSS_TYPES.items() if F_DIVERGENCE in own.settings or name == "sft"]
_MEANT = {
    **{name: f" It is a `divergence`: write `loss: {{divergence: {name}}}`." for name in DIVERGENCES},
    "dpo": " DPO's loss is `sigmoid`.",
    "simpo": " For SimPO, write `loss: {loss_type: sigmoid, ratio: simpo, beta: 2}`.",
    **dict.fromkeys(("kto", "kto_pair", "apo_zero_unpaired"), " KTO is a task: write `task: kto`."),
}


def unread_settings(names: Iterable[str]) -> list[str]:
    """The settings that this mix does not read. No names stand for the `divergence` loss."""
    names = list(names)
    # On its own, `sigmoid` is the logistic divergence, which smooths its labels.
    read = {F_DIVERGENCE, SMOOTHING} if names in ([], ["sigmoid"]) else set()
    read.update(setting for name in names if name in LOSS_TYPES for setting in LOSS_TYPES[name].settings)
    # With a loss that does not suit it, an f-divergence is a mistake of another kind.
    read.update([F_DIVERGENCE] if set(names) - set(TAKE_F_DIVERGENCE) else [])
    return [setting for setting in (F_DIVERGENCE, SMOOTHING, "discopop_tau") if setting not in read]


def check_names(given: Any) -> None:
    """`given` is whatever was written for `loss_type`."""
    for name in () if given is None else given if given and isinstance(given, list) else [given]:
        if not (isinstance(name, str) and name in LOSS_TYPES):
            hint = _MEANT.get(str(name).lower()) or suggest(str(name), LOSS_TYPES)
            problem = f"has {quoted(name, 60)}, which is not one of {', '.join(LOSS_TYPES)}.{hint}"
            raise SettingError("loss_type", problem)


def check_mix(loss: Any) -> None:
    """`loss` is a `LossConfig` that has a `loss_type`."""
    names, weights = loss.loss_types, loss.loss_weights
    because = f"`loss_type` is {' + '.join(names)}"
    for is_wrong, key, problem in (
        (
            weights is not None and len(weights) != len(names),
            "loss_weights",
            f"has {len(weights or ())} entries, but {because}. Give one for each loss.",
        ),
        (weights and not any(weights), "loss_weights", "are all 0, so nothing would train. Raise one."),
        (
            loss.ratio == "simpo" and not loss.bregman,
            "ratio",
            f"is simpo, which takes a `divergence`, but {because}. Remove one.",
        ),
        (
            loss.f_divergence_type != "reverse_kl" and not set(names) <= set(TAKE_F_DIVERGENCE),
            F_DIVERGENCE,
            f"is only supported for the following loss types: {', '.join(TAKE_F_DIVERGENCE)}. Its rewards have a "
            f"term that cancels only in the margin, and {because}. Remove it.",
        ),
        (
            "exo_pair" in names and not loss.label_smoothing,
            SMOOTHING,
            "is 0, but `exo_pair` takes its log. Set it, such as to 0.001.",
        ),
        (
            loss.sorts_step and loss.use_weighting,
            "use_weighting",
            "weighs pairs, but AOT compares answers of different pairs. Remove it.",
        ),
        (
            loss.sorts_step and loss.pairs == "all",
            "pairs",
            "is all, which gives pairs different weights, but AOT sorts pairs of equal weight. Remove it.",
        ),
    ):
        if is_wrong:
            raise SettingError(key, problem)
