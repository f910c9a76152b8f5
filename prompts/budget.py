"""Upper bounds on the model calls of a whole experiment, which are printed before it starts."""

from collections.abc import Sequence
from typing import NamedTuple

from prompts.config import PromptSettings
from prompts.splits import Split
from prompts.strategies.metaspo import adaptation_cost
from prompts.strategies.table import STRATEGIES


class PlannedCalls(NamedTuple):
    search: int  # calls of the base model
    evaluation: int  # also calls of the base model
    optimizer: int  # if no candidate is rejected
    optimizer_with_retries: int
    judge: int  # if every reply of the judge can be parsed
    other_models: int  # of all of them together

    def describe(self) -> str:
        text = (
            f"Planned calls, at most: {self.search:,} of the base model to search and {self.evaluation:,} to test"
        )
        if self.other_models:
            text += f"; {self.other_models:,} of the other models"
        if self.optimizer:
            text += f"; {self.optimizer:,} of the optimizer ({self.optimizer_with_retries:,} with every retry)"
        return text + (f"; {self.judge:,} of the judge" if self.judge else "")


def plan_calls(
    source: Sequence[Split], unseen: Sequence[Split], settings: PromptSettings, other_models: int = 0
) -> PlannedCalls:
    search, evaluation, candidates, analyses = _totals(source, unseen, settings)
    judged = [[split for split in splits if split.task.is_judged] for splits in (source, unseen)]
    induced = settings.evaluation.induced_prompts * len(unseen)
    return PlannedCalls(
        min(search, settings.search.max_calls or search),
        evaluation,
        analyses + candidates + induced,
        analyses + (candidates + induced) * (1 + settings.search.retries),
        sum(_totals(judged[0], judged[1], settings)[:2]) + other_models * _tests(judged[0], judged[1], settings),
        other_models * _tests(source, unseen, settings),
    )


def _systems(settings: PromptSettings) -> int:
    return 1 + bool(settings.search.rounds and settings.search.system_candidates)


def _tests(source: Sequence[Split], unseen: Sequence[Split], settings: PromptSettings) -> int:
    """One model's calls for the tables of the source tasks and the unseen ones."""
    compared, induced = len(settings.evaluation.compare), settings.evaluation.induced_prompts
    calls = sum(
        ((1 + compared) * len(s.task.prompts) + bool(settings.search.rounds)) * len(s.test) for s in source
    )
    return calls + sum(
        (_systems(settings) + compared) * (len(s.task.prompts) + induced) * len(s.test) for s in unseen
    )


def _totals(source: Sequence[Split], unseen: Sequence[Split], settings: PromptSettings) -> tuple[int, ...]:
    """The base model's calls to search and to test, the candidates written from failures, and their analyses."""
    config, rounds = settings.search, settings.evaluation.adaptation_rounds
    strategy = STRATEGIES[config.chosen_strategy]
    search, candidates = strategy.max_cost(source, config) if config.rounds else (0, 0)
    analyses = (strategy.optimizer_calls - 1) * candidates
    systems, evaluation = _systems(settings), _tests(source, unseen, settings)
    for split in unseen:
        prompts = len(split.task.prompts) + settings.evaluation.induced_prompts
        calls, proposed = adaptation_cost(split, prompts, rounds, config)
        evaluation += systems * (calls + rounds * len(split.test))
        candidates, analyses = candidates + systems * proposed, analyses + systems * proposed
    return search, evaluation, candidates, analyses
