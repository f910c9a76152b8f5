"""What matters in a prompt search, measured on the development tasks.

    python -m benchmarks.prompt_ablation SENTIMENT --writer http://127.0.0.1:8091/v1

Whole searches are too noisy to compare at an affordable number of seeds, so this measures their two halves apart.
First it scores the prompts that each kind of request gets from the optimizer. Then it replays each way of
selecting many times on those prompts' stored grades, and scores its choice on rows that it did not see.
"""

import argparse
import math
import random
from pathlib import Path
from statistics import fmean, pvariance, stdev

from benchmarks import prompt_tasks
from lmbase.chat.calls import open_replies
from lmbase.chat.config import ChatModelConfig
from lmbase.chat.requests import Request
from lmbase.tasks.grading import Grader
from prompts import racing
from prompts.config import DEFAULT_SYSTEM_PROMPT, PromptSettings
from prompts.lineage import Lineage
from prompts.proposing import Proposer
from prompts.roles import ModelRoles
from prompts.splits import split_tasks
from prompts.strategies.cells import interleaved, trials_of
from prompts.strategies.ladder import Ladder, fitted, full_schedule
from prompts.writers.base import GradedRow, ProposalRequest
from prompts.writers.guided import GuidedWriter

PROMPTS, ROWS, PROBABILITY_ROWS = 16, 192, 48  # of each kind of request, and of each prompt
CALLS, CANDIDATES, SELECTION_ROWS, GATE = 400, 18, 128, 12  # of one replay


def grades_of(grader, system, cells):
    trials = [trials_of(system, [cell])[0] for cell in cells]
    return [grade for [grade] in grader.grade(trials, "")]


def write_prompts(grader, proposer, splits, cells):
    """Prints the scores of each kind of request, and returns every prompt's score on every cell."""
    start, scores = proposer.lineage.start(DEFAULT_SYSTEM_PROMPT, None, "search"), {}

    def write(name, parent, round, **kind):
        feedback, generator = interleaved(splits, "feedback")[:48], random.Random(round)
        graded = zip(feedback, grades_of(grader, parent.text, feedback), strict=True)
        rows = [GradedRow(cell.split.task, cell.prompt, grade) for cell, grade in graded]
        wrong, right = ([row for row in rows if row.grade.score == score] for score in (0, 1))
        requests = [
            ProposalRequest(
                parent, None, parent.text, 1500, generator.sample(wrong, 3 if kind else 8), **kind,
                successes=generator.sample(right, 3),
            )
            for _ in range(PROMPTS)
        ]  # fmt: skip
        written = list(filter(None, proposer.propose(requests, splits, round, "")))
        scores.update({one: [g.score for g in grades_of(grader, one.text, cells)] for one in written})
        means = [100 * fmean(scores[one]) for one in written]
        error = stdev(means) / math.sqrt(len(means))
        print(
            f"{name:<36}{len(means):3} valid, mean {fmean(means):.1f} ± {error:.1f}, best {max(means):.1f}",
            flush=True,
        )
        return written

    scores[start] = [grade.score for grade in grades_of(grader, start.text, cells)]
    print(f"The starting prompt scores {100 * fmean(scores[start]):.1f}", flush=True)
    write("Analysis, then a rewrite", start, 1)
    best = max(write("One call", start, 2, in_one_call=True), key=lambda one: fmean(scores[one]))
    write("One call, from the best of those", best, 3, in_one_call=True)
    return {one.text: own for one, own in scores.items()}


def label_probabilities(grader, system, cells):
    """Of each cell's right label, over the whole vocabulary."""
    labels = tuple(cells[0].split.task.metric.labels)
    requests = [Request(trials_of(system, [cell])[0].messages(cell.case), choices=labels) for cell in cells]
    replies = zip(cells, grader.base.ask(requests), strict=True)
    return [math.exp(reply.logps[labels.index(cell.case.targets[0])]) for cell, reply in replies]


class Replay:
    """Stands in for the grader. A trial is a prompt with the indices of some cells."""

    def __init__(self, scores):
        self.table, self.seen = scores, set()

    def mean(self, text, cells):
        self.seen.update((text, cell) for cell in cells)
        return fmean(self.table[text][cell] for cell in cells)

    def grade(self, trials, stage):
        self.scores(trials, stage)

    def scores(self, trials, stage):
        return [self.mean(trial.system, trial.cases) for trial in trials]

    def is_blocked(self, trials):
        return False


def _trials(candidate, cells):
    return [racing.Trial(None, candidate.text, "", cells)]


def _rounds(candidates):
    return [candidates[at : at + CANDIDATES // 3] for at in range(0, CANDIDATES, CANDIDATES // 3)]


def ladder(replay, start, candidates, cells, has_final=True):
    schedule = fitted(full_schedule(len(cells), 1, list(map(len, _rounds(candidates))), 0), CALLS)
    climbing = Ladder(replay, schedule, lambda one, rows: _trials(one, cells[:rows]), [start])
    for new in _rounds(candidates):
        climbing.enter(new, "")
    return climbing.final(has_final * (CALLS - len(replay.seen)), "")


def ladder_on_disputed_rows(replay, start, candidates, cells):
    """The first rung has the rows on which the first candidates disagree most."""
    first, rest = cells[: 2 * GATE], cells[2 * GATE :]
    spread = {cell: pvariance([replay.mean(one.text, [cell]) for one in candidates[:4]]) for cell in first}
    return ladder(replay, start, candidates, sorted(first, key=lambda cell: -spread[cell]) + rest)


def race(replay, start, candidates, cells):
    """MetaSPO's: each round's winner challenges the incumbent."""
    rows = max(
        n for n in range(len(cells)) if n + 3 * racing.cost(CANDIDATES // 3, [n], exhaustive=False) <= CALLS
    )
    for new in _rounds(candidates):
        [[best, *_]] = racing.race(
            replay, [{one: _trials(one, cells[:rows]) for one in new}], "", exhaustive=False
        )
        start = max(start, best, key=lambda one: replay.mean(one.text, cells[:rows]))
    return start


def three_row_gate(replay, start, candidates, cells, rows):
    """GEPA's: a candidate that beats the best so far on three rows is scored on all the validation rows."""
    validation, train = cells[:rows], cells[rows:]
    for index, one in enumerate(candidates):
        three = train[3 * index % (len(train) - 2) :][:3]
        if len(replay.seen) < CALLS and replay.mean(one.text, three) > replay.mean(start.text, three):
            start = max(start, one, key=lambda own: replay.mean(own.text, validation))
    return start


def probability_gate(replay, start, candidates, cells, probabilities):
    """The right label's probability picks four finalists, and the metric picks among them."""
    gate = [cell for cell in cells if cell < PROBABILITY_ROWS][:GATE]
    finalists = sorted(candidates, key=lambda one: -fmean(probabilities[one.text][cell] for cell in gate))
    replay.seen.update((one.text, -1 - cell) for one in candidates for cell in gate)
    rows = (CALLS - len(replay.seen)) // 4
    return max(finalists[:4], key=lambda one: replay.mean(one.text, cells[:rows]))


def replay_selections(scores, probabilities, replays):
    ways = {
        "Ladder": ladder,
        "Ladder without its final": lambda *given: ladder(*given, has_final=False),
        "Ladder, disputed rows first": ladder_on_disputed_rows,
        "Gate on the label's probability": lambda *given: probability_gate(*given, probabilities),
        "MetaSPO's race": race,
    } | {
        f"Three-row gate, then {rows} rows": lambda *given, rows=rows: three_row_gate(*given, rows)
        for rows in (16, 32, 64, 96)
    }
    found = {name: [] for name in ways}
    for seed in range(replays):
        generator = random.Random(seed)
        texts = generator.sample(list(scores)[1:], CANDIDATES)
        cells = generator.sample(range(ROWS), ROWS)
        for name, way in ways.items():
            lineage, replay = Lineage(), Replay(scores)
            start = lineage.start(DEFAULT_SYSTEM_PROMPT, None, "")
            chosen = way(replay, start, [lineage.add(text, start, 1) for text in texts], cells[:SELECTION_ROWS])
            held_out = 100 * fmean(scores[chosen.text][cell] for cell in cells[SELECTION_ROWS:])
            found[name].append((held_out, len(replay.seen)))
    for name, results in found.items():
        gaps = [own[0] - other[0] for own, other in zip(results, found["Ladder"], strict=True)]
        score, calls = map(fmean, zip(*results, strict=True))
        error = stdev(gaps) / math.sqrt(replays)
        print(f"{name:<36}{score:.1f} ({fmean(gaps):+.1f} ± {error:.1f}), {calls:.0f} calls")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--writer", required=True, help="the URL of the server of the optimizer")
    parser.add_argument("--replays", type=int, default=1000)
    parser.add_argument("--cache", type=Path, default=Path("runs/prompt-ablation.sqlite"))
    options = parser.parse_args()

    tasks = prompt_tasks.sentiment_tasks(options.tasks, prompt_tasks.DEVELOPMENT)
    settings = PromptSettings(search={"retries": 0})
    splits, _ = split_tasks(tasks, [], settings)
    cells = interleaved(splits, "test")[:ROWS]
    models = {
        "base": {"name": prompt_tasks.BASE, "max_tokens": 12},
        "optimizer": prompt_tasks.writer(options.writer),
    }
    roles = ModelRoles({role: ChatModelConfig(**model) for role, model in models.items()}, tasks, guided=True)
    with open_replies(options.cache) as database:
        base, optimizer = roles.callers(database).values()
        grader = Grader(base, None, lambda *_: None)
        scores = write_prompts(
            grader, Proposer(optimizer, GuidedWriter(), Lineage(), settings, lambda *_: None), splits, cells
        )
        probabilities = {text: label_probabilities(grader, text, cells[:PROBABILITY_ROWS]) for text in scores}
    replay_selections(scores, probabilities, options.replays)


if __name__ == "__main__":
    main()
