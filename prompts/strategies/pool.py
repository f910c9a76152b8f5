"""The default search. It keeps a pool of prompts, writes each new one in a single call, and scores it on a ladder.

The system prompt is searched first, and always under the given user prompts, because an unseen task comes with
untuned ones. The inner loop follows, under the winner. It tunes each task's user prompt, and selects its few-shot
examples.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

from lmbase.tasks import slots
from lmbase.tasks.grading import Trial
from lmbase.tasks.results import failed_rows
from prompts.config import SearchConfig
from prompts.edits import words
from prompts.lineage import Candidate
from prompts.splits import Prompts, Split
from prompts.strategies import fewshot
from prompts.strategies.base import SearchContext, SearchStrategy
from prompts.strategies.cells import Cell, interleaved, trials_of
from prompts.strategies.ladder import Ladder, Schedule, fitted, full_schedule
from prompts.writers.base import GradedRow, ProposalRequest

log = logging.getLogger(__name__)
_FAILURES, _SUCCESSES = 3, 3  # the most that one request carries
_PARENTS = 3
_INNER_SHARE = 1 / 5  # of `max_calls`


class PoolSearch(SearchStrategy):
    def __init__(self, context: SearchContext, name: str, system: str, prompts: Prompts) -> None:
        super().__init__(context, name, system, prompts)
        self.system.chosen = True
        self._hit_max_calls = False

    @staticmethod
    def min_budget(splits: Sequence[Split], config: SearchConfig) -> int:
        return fitted(_schedules(splits, config)[0], 0).calls

    @staticmethod
    def max_cost(splits: Sequence[Split], config: SearchConfig) -> tuple[int, int]:
        calls = sum(schedule.calls for schedule in _schedules(splits, config)) if splits else 0
        return calls, config.rounds * (len(splits) * config.user_candidates + config.system_candidates)

    def run(self) -> str:
        config, splits = self.config, list(self.beams)
        tuned = [split for split in splits if config.user_candidates and not self._is_products_input(split)]
        with_examples = splits if config.examples else []
        ladders = len(tuned) + len(with_examples)
        if config.system_candidates:
            self._tune_system(self.calls_left * (1 - _INNER_SHARE * bool(ladders)))
        if tuned:
            self._tune_users(tuned, self.calls_left / ladders)
        for index, split in enumerate(with_examples):
            self._select_examples(split, self.calls_left / (len(splits) - index))
        if self._hit_max_calls:
            return "max_calls"
        return "no_failures" if config.writes_prompts and self.rounds < config.rounds else "rounds"

    def _tune_system(self, calls: float) -> None:
        splits, start = list(self.beams), self.system
        schedule = fitted(_system_schedule(splits, self.config), calls)
        self._hit_max_calls |= sum(schedule.rounds) < self.config.rounds * self.config.system_candidates
        validation, feedback = interleaved(splits, "validation"), interleaved(splits, "feedback")
        ladder = self._ladder(schedule, lambda one, rows: trials_of(one.text, validation[:rows]), [start])
        self._check_start(trials_of(start.text, validation[: schedule.rungs[-1]]))
        for round, children in enumerate(schedule.rounds, 1):
            stage = f"Search, round {round}: system prompts"
            requests = self._requests(ladder, children, feedback, trials_of, self.system_request, stage)
            if not requests:
                continue
            ladder.enter(list(filter(None, self.proposer.propose(requests, splits, round, stage))), stage)
            self._adopt(ladder.winner())
            self.rounds = round
            scores = (100 * (one.score or 0) for one in (start, self.system))
            log.info("Round {}: validation score {:.1f} at the start, {:.1f} now".format(round, *scores))
        self._adopt(ladder.final(max(calls, schedule.calls) - self.calls, "Search: the final"))
        self._rank_given_prompts(validation[: self.system.rows])

    def _tune_users(self, splits: Sequence[Split], calls: float) -> None:
        """`calls` is for each task. The tasks' requests go to the optimizer together."""
        ladders: dict[Split, Ladder] = {}
        left = self.calls_left
        for split in splits:
            if schedule := self._affordable(_user_schedule(split, self.config), calls, left):
                left -= schedule.calls
                ladders[split] = self._ladder(schedule, partial(self._user_trials, split), self.beams[split])
                self._check_start(self._user_trials(split, self.beams[split][0], schedule.rungs[-1]))
        for round in range(1, max((len(one.schedule.rounds) for one in ladders.values()), default=0) + 1):
            stage = f"Search, round {round}: user prompts"
            asked = [
                (split, request)
                for split, ladder in ladders.items()
                for children in ladder.schedule.rounds[round - 1 : round]
                for request in self._user_requests(split, ladder, children, stage)
            ]
            written = self.proposer.propose([request for _, request in asked], self.beams, round, stage)
            for split, ladder in ladders.items():
                own = [child for (owner, _), child in zip(asked, written, strict=True) if child and owner is split]
                ladder.enter(own, stage)
                self._adopt(ladder.winner(), split)
            self.rounds = max(self.rounds, round * bool(asked))
        for split, ladder in ladders.items():
            self._adopt(ladder.final(ladder.schedule.final, "Search: the final of the user prompts"), split)

    def _select_examples(self, split: Split, calls: float) -> None:
        sets = fewshot.candidate_sets(split, self.config.examples, self.random)
        if not (schedule := self._affordable(_example_schedule(split, len(sets)), calls, self.calls_left)):
            return
        given = self._lineage.start(fewshot.describe(split.task.examples), split.task.name, self.name, "examples")
        shots = {self._lineage.add(fewshot.describe(one), given, 1): one for one in sets[: sum(schedule.rounds)]}

        def trials(candidate: Candidate, rows: int) -> list[Trial]:
            [trial] = self._user_trials(split, self.beams[split][0], rows)
            return [trial._replace(examples=shots.get(candidate))]

        ladder, stage = Ladder(self.grader, schedule, trials, [given]), f"Selecting examples for {split.task.name}"
        ladder.enter(list(shots), stage)
        (winner := ladder.final(schedule.final, stage)).chosen = True
        if winner is not given:
            self.examples[split] = shots[winner]

    def _user_trials(self, split: Split, user: Candidate, rows: int) -> list[Trial]:
        return [Trial(split.task, self.system.text, user.text, split.validation[:rows])]

    def _user_requests(self, split: Split, ladder: Ladder, children: int, stage: str) -> list[ProposalRequest]:
        def answer(prompt: str, cells: Sequence[Cell]) -> list[Trial]:
            return [Trial(split.task, self.system.text, prompt, [cell.case for cell in cells])]

        feedback = [Cell(split, "", case) for case in split.feedback]
        return self._requests(ladder, children, feedback, answer, partial(self.user_request, split), stage)

    def _requests(
        self,
        ladder: Ladder,
        children: int,
        feedback: Sequence[Cell],
        answer: Callable[[str, Sequence[Cell]], list[Trial]],
        request: Callable[..., ProposalRequest],
        stage: str,
    ) -> list[ProposalRequest]:
        """The leaders share the round's feedback rows. Those that fail on some share its children."""
        cells = self.random.sample(feedback, min(ladder.schedule.feedback, len(feedback)))
        parents = ladder.leaders()[: min(_PARENTS, children, math.ceil(len(cells) / (2 * _FAILURES)))]
        trials = {parent: answer(parent.text, cells[at :: len(parents)]) for at, parent in enumerate(parents)}
        self.grader.grade([trial for own in trials.values() for trial in own], f"{stage}, finding failures")
        rows = {parent: self._graded_rows(own) for parent, own in trials.items()}
        failures = {one: found for one in parents if (found := [row for row in rows[one] if row.grade.score < 1])}
        requests = []
        for at, (parent, found) in enumerate(failures.items()):
            successes = [row for row in rows[parent] if row.grade.score >= 1]
            for shown in self.sample_failures(found, len(range(at, children, len(failures))), _FAILURES):
                right = self.random.sample(successes, min(_SUCCESSES, len(successes)))
                requests.append(request(parent, shown, successes=right, in_one_call=True))
        return requests

    def _graded_rows(self, trials: Sequence[Trial]) -> list[GradedRow]:
        graded = zip(trials, self.grader.grade(trials, "Scoring"), strict=True)
        return [GradedRow(t.task, t.prompt, g) for t, grades in graded for g in grades if not g.reply.failure]

    def _ladder(
        self, schedule: Schedule, trials: Callable[[Candidate, int], list[Trial]], given: Sequence[Candidate]
    ) -> Ladder:
        """A product's prompt is not changed for a gain that may be luck."""
        return Ladder(self.grader, schedule, trials, given, needs_margin=any(map(self.protected, given)))

    def _affordable(self, full: Schedule, share: float, left: float) -> Schedule | None:
        """If its share of the calls is too small for any schedule, it takes from those of later tasks."""
        schedule = fitted(full, share)
        self._hit_max_calls |= schedule.calls > left or schedule.rounds != full.rounds
        return schedule if schedule.calls <= left else None

    def _adopt(self, candidate: Candidate, split: Split | None = None) -> None:
        candidate.chosen = True
        if split:
            self.beams[split] = [candidate]
        else:
            self.system = candidate

    def _check_start(self, trials: Sequence[Trial]) -> None:
        """Stops the run if the requests fail for most of a task's rows."""
        rows = list(zip(trials, self.grader.grade(trials, "Scoring"), strict=True))
        for task in dict.fromkeys(trial.task for trial in trials):
            failed_rows(task, [[[g for trial, grades in rows if trial.task is task for g in grades]]], "searching")
        self.warn_of_truncated_thinking()

    def _rank_given_prompts(self, cells: Sequence[Cell]) -> None:
        """By the rows that the winner has already answered, in case the inner loop does not rank them."""
        rows = self._graded_rows(trials_of(self.system.text, cells))
        for split, beam in self.beams.items():
            own = [row for row in rows if row.task is split.task]
            grades = {user: [row.grade for row in own if row.prompt == user.text] for user in beam}
            scores = {user: split.task.metric.total(found) if found else 0 for user, found in grades.items()}
            beam.sort(key=scores.__getitem__, reverse=True)

    def _is_products_input(self, split: Split) -> bool:
        """A product whose rules are all in its system prompt sends its users' messages as they are."""
        blanks = dict.fromkeys(split.task.slots, "")
        is_bare = not any(words(slots.fill(prompt, blanks)) for prompt in split.task.prompts)
        return is_bare and bool(self.config.system_candidates and self.protected(self.system))


def _schedules(splits: Sequence[Split], config: SearchConfig) -> list[Schedule]:
    """Those of all the ladders, in the order in which they run."""
    return [
        *([_system_schedule(splits, config)] if config.system_candidates else []),
        *(_user_schedule(split, config) for split in splits if config.user_candidates),
        *(_example_schedule(split, fewshot.SETS) for split in splits if config.examples),
    ]


def _system_schedule(splits: Sequence[Split], config: SearchConfig) -> Schedule:
    rows = sum(len(split.validation) * len(split.task.prompts) for split in splits)
    feedback = sum(len(split.feedback) for split in splits)
    return full_schedule(rows, 1, [config.system_candidates] * config.rounds, feedback)


def _user_schedule(split: Split, config: SearchConfig) -> Schedule:
    rounds = [config.user_candidates] * config.rounds
    return full_schedule(len(split.validation), len(split.task.prompts), rounds, len(split.feedback))


def _example_schedule(split: Split, sets: int) -> Schedule:
    return full_schedule(len(split.validation), 1, [sets], 0)
