"""Holding back enough of a budget for the final test, so that a search which runs out still ends with scores.

The starting prompts are tested before the search, which shows what a test row costs. The reserve is the rest of
the test under the longest prompts that have been tried, if every reply is as long as the longest so far. A batch
of trials that makes the reserve too large ends the search before it sees their scores, so none of them can win.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import ROUND_CEILING, Context
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from lmbase.chat.budget import END_TOKENS, Amount, BudgetSpent, Meter, TokenCounts, total
from lmbase.chat.calls import Caller
from lmbase.errors import InputError
from lmbase.progress import Progress
from lmbase.tasks.grading import Grader, Trial
from lmbase.tasks.metrics import Case, Grade
from lmbase.tasks.task import Task
from prompts.budget import PlannedCalls
from prompts.config import MAX_GROWTH, PromptSettings
from prompts.roles import ModelRoles
from prompts.splits import Split
from prompts.strategies.metaspo import adaptation_cost

if TYPE_CHECKING:
    from lmbase.chat.local import LocalModel

# In bytes: the fixed wording of a request to the judge, and of one to the optimizer.
_JUDGE_WORDING, _OPTIMIZER_WORDING = 500, 2000
_SPARE_REQUESTS = 2  # A request is sent only if its whole bound fits, and one may be lost.
_LOSS_MARGIN = 1.5  # The test may lose more of its requests than the search has.
_BYTES_PER_TOKEN = 4  # in typical English


class RequestGroup(NamedTuple):
    """Some similar requests to one model."""

    role: str
    calls: float
    size: float  # the mean `Meter.size`, without the replies that they quote
    quotes: Mapping[str, int] = {}  # how many replies of each role a request holds


class Rate(NamedTuple):
    density: float  # input tokens per `Meter.size`
    reply: int  # output tokens per request


class CostPlan:
    """The requests of an experiment's tests, and what they can cost. Creating one refuses too small a budget."""

    def __init__(
        self, source: Sequence[Split], unseen: Sequence[Split], settings: PromptSettings, roles: ModelRoles
    ):
        self.source, self.unseen, self.settings, self.budget = source, unseen, settings, roles.budget
        self.meters: dict[str, Meter] = {role: own.meter for role, own in roles.models.items() if own.meter}
        self.worst = {role: Rate(1.0, roles.sampling(role).max_tokens + END_TOKENS) for role in roles.models}
        self.tested = list(roles.tested)
        self._systems = [settings.system_prompt, *settings.evaluation.compare.values()]
        self._sizes: dict[Split, tuple[float, float, int]] = {}
        self._judged: dict[Split, tuple[float, float]] = {}  # the share of rows, and the size of their rubrics
        self._longest: dict[Task, tuple[Case, int]] = {}
        for split in (*source, *unseen):
            cases, prompt = split.train + split.test, max(split.task.prompts, key=len)
            sizes = self._sizes_of(Trial(split.task, settings.system_prompt, prompt, cases))
            self._sizes[split] = _mean(sizes[: len(split.train)]), _mean(sizes[len(split.train) :]), max(sizes)
            self._longest[split.task] = cases[sizes.index(max(sizes))], max(sizes)
            judged = [_bytes(case.rubric, *case.targets[:1]) for case in split.test if case.rubric]
            self._judged[split] = len(judged) / len(split.test), _mean(judged)
        self._check()

    def baseline(self) -> list[Trial]:
        return [
            Trial(split.task, system, prompt, split.test)
            for system in self._systems
            for split in (*self.source, *self.unseen)
            for prompt in split.task.prompts
        ]

    def growth(self, trial: Trial) -> int:
        """How much larger the trial makes its task's longest request than the starting prompts do."""
        case, size = self._longest[trial.task]
        return max(self._sizes_of(trial._replace(cases=[case]))[0] - size, 0)

    def after_search(self, system: int | None, user: Mapping[Task, int]) -> Iterator[RequestGroup]:
        """Given the growth from a new system prompt and from each task's new user prompt, if there are any."""
        evaluation, search, longer = self.settings.evaluation, self.settings.search, system or 0
        systems, rounds = 1 + (system is not None), evaluation.adaptation_rounds
        for split in self.source:
            if system is not None or split.task in user:
                yield from self._answering(split, len(split.test), longer + user.get(split.task, 0))
        for split in self.unseen:
            rows, given, induced = len(split.test), len(split.task.prompts), evaluation.induced_prompts
            calls, candidates = adaptation_cost(split, given + induced, rounds, search)
            yield from self._answering(split, (systems - 1) * given * rows, longer)
            for text in self._systems[1:]:
                growth = self.growth(Trial(split.task, text, split.task.prompts[0], []))
                yield from self._answering(split, induced * rows, growth + MAX_GROWTH)
            yield from self._answering(split, systems * induced * rows, longer + MAX_GROWTH)
            yield from self._answering(
                split, systems * (calls + rounds * rows), longer + MAX_GROWTH, is_test=False
            )
            rewrites = (systems * candidates + induced) * (1 + search.retries)
            yield self._writing(systems * candidates + rewrites, self._sizes[split][2], longer)

    def least(self) -> Amount:
        """A budget that covers the tests of the starting prompts, however long the replies are."""
        work = list(self.after_search(None, {}))
        for trial in self.baseline():
            split = next(split for split in self._sizes if split.task is trial.task)
            work += self._answering(split, len(trial.cases), self.growth(trial))
        for split in self.source:
            work += self._answering(split, len(split.train) * len(split.task.prompts), 0, is_test=False)
        return total([self.amount(work, self.worst), self.spare(work)])

    def _check(self) -> None:
        if self.budget.limit and (short := self.budget.exceeded_by(least := self.least())):
            enough = " and ".join(f"`budget.{key}: {_rounded_up(getattr(least, key))}`" for key in short)
            raise InputError(
                "The budget is too small to be sure of scoring the starting prompts, since every reply may reach "
                f"`max_tokens`. Set at least {enough}, or lower `evaluation.rows` or the models' `max_tokens`."
            )

    def estimates(self, planned: PlannedCalls) -> dict[str, Any]:
        """For `trimtab check`: all the planned calls, with the starting prompts and the longest replies."""
        calls = {"base": planned.search + planned.evaluation, "judge": planned.judge}
        calls |= {role: planned.other_models // (len(self.tested) - 1) for role in self.tested[1:]}
        rows = [own for split in self._sizes for own in self._answering(split, len(split.test), 0)]
        counts = {role: sum(own.calls for own in rows if own.role == role) for role in calls}
        work = [own._replace(calls=own.calls * calls[own.role] / counts[own.role]) for own in rows]
        work.append(self._writing(planned.optimizer, max(sizes[2] for sizes in self._sizes.values()), 0))
        rates = {role: rate._replace(density=1 / _BYTES_PER_TOKEN) for role, rate in self.worst.items()}
        models: dict[str, Any] = {}
        for meter in self.budget.meters:
            tokens, cost = self.amount([own for own in work if self.meters.get(own.role) is meter], rates)
            models[meter.key] = {"tokens": round(tokens), "cost": cost if meter.has_price else None}
        limit, least = self.budget.limit, self.least()
        keys = limit.model_dump(exclude_none=True) if limit else {}
        return {"models": models, "least_budget": {key: float(_rounded_up(getattr(least, key))) for key in keys}}

    def amount(self, work: Sequence[RequestGroup], rates: Mapping[str, Rate]) -> Amount:
        amounts = []
        for own in (own for own in work if own.calls):
            density, reply = rates[own.role]
            # Quoting escapes a reply, and another model may take more tokens for it.
            quoted = sum(2 * count * rates[role].reply for role, count in own.quotes.items())
            tokens = (math.ceil(own.calls * each) for each in (own.size * density + quoted, reply))
            amounts.append(self.meters[own.role].amount(TokenCounts(*tokens)))
        return total(amounts)

    def spare(self, work: Sequence[RequestGroup]) -> Amount:
        """Room for the bound of the last request, which may be far above its real usage."""
        above_mean = max(longest - test for _, test, longest in self._sizes.values())
        single = [
            self.amount([own._replace(calls=_SPARE_REQUESTS, size=own.size + above_mean)], self.worst)
            for own in work
            if own.calls
        ]
        return Amount(*map(max, zip(Amount(), *single, strict=True))) if single else Amount()

    def _answering(self, split: Split, calls: int, growth: int, *, is_test: bool = True) -> Iterator[RequestGroup]:
        """Every tested model answers for a test, and only the base model for a search."""
        train, test, _ = self._sizes[split]
        size, (share, material) = test if is_test else max(train, test), self._judged[split]
        for role in self.tested if is_test else ["base"]:
            yield RequestGroup(role, calls, size + growth)
            if share:
                yield RequestGroup("judge", calls * share, size + material + _JUDGE_WORDING, {role: 1})

    def _writing(self, calls: int, longest: int, growth: int) -> RequestGroup:
        """The optimizer sees a few rows with their replies and targets, or its own analysis."""
        size = 4 * longest + growth + MAX_GROWTH + _OPTIMIZER_WORDING
        return RequestGroup("optimizer", calls, size, {"base": 3, "optimizer": 1})

    def _sizes_of(self, trial: Trial) -> list[int]:
        return [self.meters["base"].size(request) for request in trial.requests()]


class ReservingGrader(Grader):
    """During a search, it keeps the budget's reserve in step with the prompts and replies that it has seen."""

    def __init__(self, callers: Mapping[str, Caller], progress: Progress, plan: CostPlan) -> None:
        super().__init__(callers["base"], callers.get("judge"), progress)
        self._callers, self._plan, self._budget = callers, plan, plan.budget
        self._graders: Sequence[Grader] = [self]
        self._system: int | None = None
        self._user: dict[Task, int] = {}
        self._needed, self._checks, self._is_searching = Amount(), 0, False

    def test_baseline(self, graders: Sequence[Grader]) -> None:
        """`graders` has one for each tested model, beginning with this one."""
        self._graders = graders
        for grader in reversed(graders):
            grader.grade(self._plan.baseline(), "Testing the starting prompts")
            if grader is not self and grader.base.model.is_local:  # The next model needs the memory.
                cast("LocalModel", grader.base.model).unload()
        self._budget.fails_rows = True  # From here on, some scores are better than none.

    def search(self, run: Callable[[], str]) -> str:
        """Runs a search until only the reserve is left, and returns why it stopped."""
        self._is_searching, self._budget.fails_rows = True, False
        try:
            self._hold_back()
            return run()
        except BudgetSpent:
            return "budget"
        finally:
            self._is_searching, self._budget.fails_rows, self._budget.reserve = False, True, Amount()

    def grade(self, trials: Sequence[Trial], stage: str) -> list[list[Grade]]:
        if not self._is_searching:
            return super().grade(trials, stage)
        start = self._plan.settings.system_prompt
        for trial in trials:
            if trial.system != start:
                alone = Trial(trial.task, trial.system, max(trial.task.prompts, key=len), [])
                self._system = max(self._system or 0, self._plan.growth(alone))
            if trial.prompt not in trial.task.prompts or trial.shots != trial.task.examples:
                growth = self._plan.growth(trial._replace(system=start))
                self._user[trial.task] = max(self._user.get(trial.task, 0), growth)
        self._hold_back()
        grades = super().grade(trials, stage)
        self._hold_back()
        return grades

    def _hold_back(self) -> None:
        """Raises `BudgetSpent` if the reserve has grown beyond what is left."""
        plan, budget = self._plan, self._budget
        work = list(plan.after_search(self._system, self._user))
        if judge := self._callers.get("judge"):
            judged = sum(
                bool(grade.case.rubric and grade.answer) for own in self._graders for _, grade in own.grades()
            )
            tries = max(judge.usage["calls"] / max(judged, 1), 1)
            work = [own._replace(calls=own.calls * tries) if own.role == "judge" else own for own in work]
        seen = {role: Rate(own.densest, own.longest) for role, own in self._callers.items() if own.densest}
        rates = plan.worst | seen
        for role in plan.tested[1:]:  # A new prompt that makes the base model write more may do so for the others.
            reply = min(max(rates[role].reply, rates["base"].reply), plan.worst[role].reply)
            rates[role] = rates[role]._replace(reply=reply)
        needed = total([plan.amount(work, rates), plan.spare(work)])
        shares = {role: _at_bound(caller, plan.meters[role]) for role, caller in self._callers.items()}
        lost = [own._replace(calls=_LOSS_MARGIN * own.calls * shares[own.role]) for own in work if own.calls]
        # Once the estimate has proved too low, a raised budget goes to the test first.
        budget.reserve = total([needed, plan.amount(lost + work * budget.ledger.fell_short, plan.worst)])
        self._checks += 1
        # A replay has less left than the search had at this point, so it goes by the answer of that time.
        key = f"{self._checks} {needed.tokens}"
        if (
            any(new > old for new, old in zip(needed, self._needed, strict=True))
            and key not in budget.ledger.approved
        ):
            if not budget.fits(Amount()):
                raise budget.stop()
            budget.ledger.write(approved=key)
        self._needed = needed


def _at_bound(caller: Caller, meter: Meter) -> float:
    """For each call so far, how many attempts were charged their bound in addition to what the rates cover."""
    lost = meter.totals["lost"] / max(meter.totals["requests"] - meter.totals["lost"], 1)
    return lost + (caller.uncounted / caller.usage["calls"] if caller.densest else 0)


def _mean(values: Sequence[int]) -> float:
    return sum(values) / max(len(values), 1)


def _bytes(*texts: str) -> int:
    return len("".join(texts).encode(errors="replace"))


def _rounded_up(value: float) -> str:
    """To two significant digits."""
    return f"{Context(2, ROUND_CEILING).create_decimal(value):f}"
