"""MetaSPO's search (arXiv 2505.09666), which alternates two loops.

The inner loop rewrites each task's user prompt under the current system prompt, and keeps a beam of the best. The
outer loop rewrites the system prompt, and adopts a candidate only if its mean over all tasks and their beams is
strictly higher.

The functions at the end bound the calls of each loop. Both the printed plan and `max_calls` use them.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from lmbase.tasks.grading import Trial
from lmbase.tasks.results import failed_rows
from prompts import racing
from prompts.config import SearchConfig
from prompts.lineage import Candidate
from prompts.splits import Prompts, Split
from prompts.strategies.base import SearchContext, SearchStrategy
from prompts.writers.base import GradedRow

log = logging.getLogger(__name__)
_USER_FAILURES, _SYSTEM_FAILURES = 3, 2  # how many of each task's failures the optimizer sees per candidate


class MetaSPOSearch(SearchStrategy):
    optimizer_calls = 2

    def __init__(self, context: SearchContext, name: str, system: str, prompts: Prompts) -> None:
        """Scores the given prompts."""
        super().__init__(context, name, system, prompts)
        self._hit_max_calls = False
        given = [{user: [self._trial(split, user)] for user in beam} for split, beam in self.beams.items()]
        racing.race(self.grader, given, "Scoring the given prompts", exhaustive=True)
        for split, beam in self.beams.items():
            graded = self.grader.grade([self._trial(split, user) for user in beam], "Scoring")
            failed_rows(split.task, [graded], "searching")
        self.warn_of_truncated_thinking()
        self._trim_beams()
        self.system.score, self.system.chosen = self._score(), True
        self.system.rows = sum(len(trial.cases) for trial in self._beam_trials(self.system))

    @staticmethod
    def min_budget(splits: Sequence[Split], config: SearchConfig) -> int:
        beams = _beam_sizes(splits, config, 0)
        step = (
            _outer_calls(splits, beams, config, 1) if config.system_candidates else _inner_calls(splits, config, 1)
        )
        return _start_calls(splits) + step

    @staticmethod
    def max_cost(splits: Sequence[Split], config: SearchConfig) -> tuple[int, int]:
        calls = _start_calls(splits) + config.rounds * _inner_calls(splits, config, config.user_candidates)
        for round in range(1, config.rounds + 1):
            calls += _outer_calls(splits, _beam_sizes(splits, config, round), config, config.system_candidates)
        return calls, config.rounds * (len(splits) * config.user_candidates + config.system_candidates)

    def run(self) -> str:
        config, splits = self.config, list(self.beams)
        while self.rounds < config.rounds:
            self.rounds += 1
            before = self._score()
            # The system prompt is the goal of the search, so its calls are reserved first.
            grown = [min(config.beam, len(beam) + config.user_candidates) for beam in self.beams.values()]
            reserved = _outer_calls(splits, grown, config, config.system_candidates)
            users = self._affordable(config.user_candidates, partial(_inner_calls, splits, config), reserved)
            has_proposed = bool(users) and self._tune_users(users, parents=1)
            sizes = list(map(len, self.beams.values()))
            systems = self._affordable(config.system_candidates, partial(_outer_calls, splits, sizes, config))
            has_proposed |= bool(systems) and self._tune_system(systems)
            if not has_proposed:
                self.rounds -= 1
                return "no_failures" if users or systems else "max_calls"
            log.info(f"Round {self.rounds}: validation score {100 * before:.1f} -> {100 * self._score():.1f}")
        return "max_calls" if self._hit_max_calls else "rounds"

    def adapt(self) -> None:
        """One round of test-time adaptation: the inner loop alone, rewriting every prompt in each beam."""
        self.rounds += 1
        self._tune_users(self.config.user_candidates, parents=self.config.beam)

    def _tune_users(self, children: int, parents: int) -> bool:
        """The inner loop. Returns whether there was a failure to learn from."""
        stage = f"{self.name.capitalize()}, round {self.rounds}: user prompts"
        members = [(split, user) for split, beam in self.beams.items() for user in beam[:parents]]
        requests, owners = [], []
        for (split, user), failures in zip(members, self._failures(members, stage), strict=True):
            for shown in self.sample_failures(failures, children, _USER_FAILURES) if failures else ():
                requests.append(self.user_request(split, user, shown))
                owners.append(split)
        races: dict[Split, racing.CandidateTrials] = {}
        for split, child in zip(
            owners, self.proposer.propose(requests, self.beams, self.rounds, stage), strict=True
        ):
            if child:
                races.setdefault(split, {})[child] = [self._trial(split, child)]
        results = racing.race(self.grader, list(races.values()), stage, exhaustive=self.config.is_exhaustive)
        for split, finalists in zip(races, results, strict=True):
            self.beams[split] += finalists
        self._trim_beams()
        return bool(requests)

    def _tune_system(self, children: int) -> bool:
        """The outer loop. Returns whether there was a failure to learn from."""
        stage = f"{self.name.capitalize()}, round {self.rounds}: system prompts"
        members = [(split, user) for split, beam in self.beams.items() for user in beam]
        by_task: dict[Split, list[GradedRow]] = {}
        for (split, _), failures in zip(members, self._failures(members, stage), strict=True):
            by_task.setdefault(split, []).extend(failures)
        samples = [self.sample_failures(found, children, _SYSTEM_FAILURES) for found in by_task.values() if found]
        if not samples:
            return False
        requests = []
        for per_task in zip(*samples, strict=True):
            # The tasks are interleaved in random order, since a guided optimizer sees only the first few failures.
            order = self.random.sample(per_task, len(per_task))
            shown = [sample[index] for index in range(_SYSTEM_FAILURES) for sample in order if index < len(sample)]
            requests.append(self.system_request(self.system, shown))
        proposed = filter(None, self.proposer.propose(requests, self.beams, self.rounds, stage))
        trials = {child: self._beam_trials(child) for child in proposed}
        [finalists] = racing.race(self.grader, [trials], stage, exhaustive=self.config.is_exhaustive)
        if finalists and self._is_better(finalists[0]):
            self.system = finalists[0]
            self.system.chosen = True
            self._trim_beams()
        return True

    def _affordable(self, wanted: int, cost: Callable[[int], int], reserved: int = 0) -> int:
        """The largest number of candidates, up to `wanted`, whose step is sure to stay within `max_calls`."""
        remaining = self.calls_left - reserved
        count = max((count for count in range(1, wanted + 1) if cost(count) <= remaining), default=0)
        self._hit_max_calls |= count < wanted
        return count

    def _trial(self, split: Split, user: Candidate, system: Candidate | None = None) -> Trial:
        return Trial(split.task, (system or self.system).text, user.text, split.validation)

    def _beam_trials(self, system: Candidate) -> list[Trial]:
        return [self._trial(split, user, system) for split, beam in self.beams.items() for user in beam]

    def _score(self) -> float:
        [score] = racing.paired_scores(self.grader, [self._beam_trials(self.system)], "Scoring")
        return score or 0.0

    def _is_better(self, system: Candidate) -> bool:
        new, old = racing.paired_scores(
            self.grader, list(map(self._beam_trials, (system, self.system))), "Scoring"
        )
        return (new or 0) > (old or 0) + 1e-9

    def _trim_beams(self) -> None:
        """Keeps the best under the current system prompt. All are already scored with it, so no call is made."""
        for split, beam in self.beams.items():
            trials = [self._trial(split, user) for user in beam]
            scores = dict(zip(beam, self.grader.scores(trials, "Scoring"), strict=True))
            beam[:] = sorted(beam, key=lambda user: -round(scores[user] or 0, 9))[: self.config.beam]
            for user in beam:
                user.chosen = True

    def _failures(self, members: Sequence[tuple[Split, Candidate]], stage: str) -> list[list[GradedRow]]:
        trials = [self._trial(split, user)._replace(cases=split.feedback) for split, user in members]
        return [
            [GradedRow(trial.task, trial.prompt, g) for g in grades if not g.reply.failure and g.score < 1]
            for trial, grades in zip(trials, self.grader.grade(trials, f"{stage}, finding failures"), strict=True)
        ]


def adaptation_cost(split: Split, prompts: int, rounds: int, config: SearchConfig) -> tuple[int, int]:
    """As `max_cost`, for some rounds of `adapt` on one task that starts with this many user prompts."""
    calls, candidates, parents = prompts * len(split.validation) if rounds else 0, 0, min(config.beam, prompts)
    for _ in range(rounds):
        calls += _inner_calls([split], config, config.user_candidates, parents)
        candidates += parents * config.user_candidates
        parents = min(config.beam, parents * (1 + config.user_candidates))
    return calls, candidates


def _beam_sizes(splits: Sequence[Split], config: SearchConfig, rounds: int) -> list[int]:
    return [min(config.beam, len(split.task.prompts) + rounds * config.user_candidates) for split in splits]


def _start_calls(splits: Sequence[Split]) -> int:
    return sum(len(split.task.prompts) * len(split.validation) for split in splits)


def _inner_calls(splits: Sequence[Split], config: SearchConfig, children: int, parents: int = 1) -> int:
    races = (racing.cost(parents * children, [len(s.validation)], exhaustive=config.is_exhaustive) for s in splits)
    return sum(races) + parents * _feedback_calls(splits) if children else 0


def _outer_calls(splits: Sequence[Split], beams: Sequence[int], config: SearchConfig, children: int) -> int:
    members = [split for split, size in zip(splits, beams, strict=True) for _ in range(size)]
    race = racing.cost(children, [len(split.validation) for split in members], exhaustive=config.is_exhaustive)
    return race + _feedback_calls(members) if children else 0


def _feedback_calls(splits: Sequence[Split]) -> int:
    """Finding failures costs nothing where the feedback rows are the validation rows, which are already scored."""
    return sum(len(split.feedback) for split in splits if split.feedback is not split.validation)
