"""What is logged about sampled answers, under TRL's names where it has one, and the warnings that follow."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from align.objectives.online import are_equal
from align.online.sampling import Rewarded

Statistics = Mapping[str, float]
_CONSTANT_STEPS = 5
# In logged steps. A policy often passes through a degenerate state early on, so that must last to be a warning.
_WINDOW = 10
_MOST_NEAR_TIES, _TEMPERATURE_JUMP = 0.7, 3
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
        "frac_reward_none": float(np.isnan(rewards).mean()),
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
    if not steps or (steps[-1]["step"] < _CONSTANT_STEPS and not is_finished):
        return {}
    if all(entry["frac_reward_zero_std"] == 1 for entry in steps):
        return {"constant": " ".join(_constant_reward(steps))}
    size = min(_WINDOW, len(steps) // 2) if is_finished or len(steps) >= 2 * _WINDOW else 0
    found = degeneration(_means(steps[:size]), _means(steps[-size:])) if size else {}
    return found | _near_ties([entry for entry in steps if "frac_near_ties" in entry])


def _near_ties(steps: Sequence[Statistics]) -> dict[str, str]:
    """Near ties also come when a model has learnt its task, but not from the start, nor with a new temperature."""
    if len(steps) < _WINDOW:
        return {}
    first, last = (fmean(entry["frac_near_ties"] for entry in own) for own in (steps[:_WINDOW], steps[-_WINDOW:]))
    temperatures = [entry["score_temperature"] for entry in steps]
    has_jumped = temperatures[-1] > _TEMPERATURE_JUMP * min(temperatures)
    if last <= _MOST_NEAR_TIES or not (first > _MOST_NEAR_TIES or has_jumped):
        return {}
    return {
        "near_ties": f"At a score temperature of {temperatures[-1]:.3g}, the best and the worst answer nearly tie "
        f"in {last:.0%} of the groups whose rewards differ, so the model learns little from them. A few extreme "
        "rewards can set the default that high. Clip the reward, or set a lower `loss.score_temperature`."
    }


def unscored(before: Statistics, after: Statistics) -> list[str]:
    """A model can raise its mean reward by getting None in place of a low one."""
    shares = before["frac_reward_none"], after["frac_reward_none"]
    warning = (
        "The reward was None for {:.0%} of the held-out samples before training, and for {:.0%} after it. The "
        "held-out reward leaves those out, and they teach nothing. To discourage such answers, score them low."
    )
    return [warning.format(*shares)] * any(shares)


def _constant_reward(steps: Sequence[Statistics]) -> Iterator[str]:
    means = _means(steps)
    if "reward" not in means:
        yield "The reward has been None for every answer, so the model learns nothing."
    elif _is_constant([entry for entry in steps if "reward" in entry]):
        yield f"The reward has been constant, at {means['reward']:g}, so the model learns nothing."
    else:
        yield "All the answers to a prompt have had equal rewards, for every prompt, so the model learns nothing."
    if means["completions/clipped_ratio"] > 0.5:
        yield "Most answers were cut off, so raise `generation.max_new_tokens`."
    yield (
        "Check the reward on the samples in `log.jsonl`. If the task is too hard, give partial credit or start "
        "with SFT; if the answers are alike, raise `generation.temperature`."
    )


def _is_constant(steps: Sequence[Statistics]) -> bool:
    ends = [entry["reward"] + deviation for entry in steps for deviation in (0, entry.get("reward_std", 0))]
    return bool(are_equal(np.array([ends])).all())


def _means(steps: Sequence[Statistics]) -> dict[str, float]:
    names = ("reward", *_SIGNS)
    values = {name: [entry[name] for entry in steps if name in entry] for name in names}
    return {name: fmean(own) for name, own in values.items() if own}
