"""What is logged about sampled answers, under TRL's names where it has one, and the warnings that follow."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from align.objectives.online import are_equal
from align.online.sampling import Rewarded

Statistics = Mapping[str, float]
# In logged steps. A policy often passes through a degenerate state early on, so that must last to be a warning.
_CONSTANT_STEPS, _WINDOW = 5, 10
_PHRASE = 3  # tokens
# For each sign of degeneration: the least that it must rise by, the least that it must reach, and its description.
_SIGNS = {
    "completions/clipped_ratio": (0.4, 0.5, "of the answers run into `generation.max_new_tokens`"),
    "completions/empty_ratio": (0.25, 0.25, "of the answers are empty"),
    "completions/repetition": (0.25, 0.4, "of an answer repeats its own earlier phrases"),
    "completions/commonest_ratio": (0.3, 0.9, "of the answers are one and the same text, whatever the prompt"),
}


def statistics_of(groups: Sequence[Rewarded]) -> dict[str, float]:
    answers, rewards = (
        [own for group in groups for own in group.completions],
        np.stack([g.rewards for g in groups]),
    )
    parts = {f"rewards/{name}/mean": np.stack([g.parts[name] for g in groups]) for name in groups[0].parts}
    scored = {name: own[~np.isnan(own)] for name, own in {"reward": rewards, **parts}.items()}
    found = {name: float(own.mean()) for name, own in scored.items() if own.size}
    if scored["reward"].size > 1:
        found["reward_std"] = float(scored["reward"].std(ddof=1))
    if len(groups) > 1:
        found["completions/commonest_ratio"] = max(Counter(own.text for own in answers).values()) / len(answers)
    return found | {
        "frac_reward_zero_std": float(are_equal(rewards).mean()),
        "completions/mean_length": fmean(len(own.ids + own.stop) for own in answers),
        "completions/clipped_ratio": fmean(not own.stopped for own in answers),
        "completions/empty_ratio": fmean(not own.text for own in answers),
        "completions/repetition": fmean(_repetition(own.ids) for own in answers),
    }


def _repetition(ids: list[int]) -> float:
    phrases = [tuple(ids[at : at + _PHRASE]) for at in range(len(ids) - _PHRASE + 1)]
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0.0


def degeneration(before: Statistics, after: Statistics) -> dict[str, str]:
    """A warning for each way in which the answers got worse while their reward rose."""
    if not after.get("reward", -np.inf) > before.get("reward", np.inf):
        return {}
    return {
        name: f"The reward rose, but {after[name]:.0%} {what}, against {before[name]:.0%} at first. The model may "
        "be exploiting the reward. Read the samples; fix the reward, or raise `loss.beta`."
        for name, (rise, level, what) in _SIGNS.items()
        if name in before and name in after and after[name] >= max(before[name] + rise, level)
    }


def of_log(history: Sequence[Statistics], *, is_finished: bool = False) -> dict[str, str]:
    """The warnings that a trainer's log calls for, by their cause."""
    steps = [entry for entry in history if "frac_reward_zero_std" in entry and "loss" in entry]
    if not steps or (len(steps) < _CONSTANT_STEPS and not is_finished):
        return {}
    if all(entry["frac_reward_zero_std"] == 1 for entry in steps):
        return {"constant": " ".join(_constant_reward(steps))}
    size = min(_WINDOW, len(steps) // 2) if is_finished or len(steps) >= 2 * _WINDOW else 0
    return degeneration(_means(steps[:size]), _means(steps[-size:])) if size else {}


def _constant_reward(steps: Sequence[Statistics]) -> Iterator[str]:
    means = _means(steps)
    rewards = {round(entry["reward"], 9) for entry in steps if "reward" in entry}
    if not rewards:
        yield "The reward has been None for every answer, so the model learns nothing."
    elif len(rewards) == 1 and not means.get("reward_std"):
        yield f"The reward has been constant, at {rewards.pop():g}, so the model learns nothing."
    else:
        yield "All the answers to a prompt have had equal rewards, for every prompt, so the model learns nothing."
    if means["completions/clipped_ratio"] > 0.5:
        yield "Most answers were cut off, so raise `generation.max_new_tokens`."
    yield (
        "Check the reward on the samples in `log.jsonl`. If the task is too hard, give partial credit or start "
        "with SFT; if the answers are alike, raise `generation.temperature`."
    )


def _means(steps: Sequence[Statistics]) -> dict[str, float]:
    names = ("reward", "reward_std", *_SIGNS)
    values = {name: [entry[name] for entry in steps if name in entry] for name in names}
    return {name: fmean(own) for name, own in values.items() if own}
