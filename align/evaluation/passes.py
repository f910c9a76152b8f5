"""The passes of an evaluation over its rows. Each adds its metrics to the per-example results.

Only one local model is in memory at a time. So the model's passes come first, and keep what the reference's passes
need: log-probabilities, samples, and the hidden states behind the exact KL. Served models import no torch.
"""

import logging
import sqlite3
from collections.abc import Container, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from align.evaluation.config import AnswersConfig
from align.evaluation.judges import AnswerPair, Judge
from align.evaluation.models import EvaluatedModel
from align.evaluation.rows import EvalRows
from lmbase.chat.calls import Caller
from lmbase.chat.notes import FailedRow, ReplyNotes, require_most
from lmbase.chat.requests import Counter, Reply, Request, Sampling
from lmbase.data.records import place_of
from lmbase.data.rows import Row, sequences_of
from lmbase.metrics import per_example
from lmbase.progress import Progress
from lmbase.rewards.reward import Reward
from lmbase.rewards.rollouts import Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from lmbase.scoring.head import Predictions

log = logging.getLogger(__name__)


class RowEvaluator:
    """`scored` lists the rows that have an answer to score, and `asked` those whose prompt the models answer.

    A row that either model fails to answer is removed from `asked`, and keeps no answer on either side.
    """

    def __init__(
        self, rows: EvalRows, samples: AnswersConfig, seed: int, notes: ReplyNotes, *, needs_expected: bool
    ) -> None:
        """With `needs_expected`, a prompt whose answers are all bad is not asked."""
        self._rows, self._settings, self._seed, items = rows, samples, seed, rows.items
        self.results = [
            per_example.new_result(i.record, i.example, rows.kind, has_answer=i.has_answer) for i in items
        ]
        self.scored = [number for number, item in enumerate(items) if item.has_answer]
        # Prompts, and one row for each, are chosen by hashes, so that the order of the file does not matter.
        # A prompt's last row is taken, so those with only a bad answer come first.
        is_good = [any(result.get("labels", [True])) for result in self.results]
        by_id = sorted(range(len(items)), key=lambda number: (is_good[number], self.results[number]["id"]))
        row_of = {self.results[number]["topic"]: number for number in by_id if items[number].has_prompt}
        self.unasked = [key for key, number in row_of.items() if needs_expected and not is_good[number]]
        for prompt_key in self.unasked:
            del row_of[prompt_key]
        shuffled = sorted(row_of, key=lambda prompt_key: xxhash.xxh3_64_digest(f"{seed} {prompt_key}".encode()))
        self.asked = sorted(row_of[prompt_key] for prompt_key in shuffled[: samples.count])
        self._notes = notes
        self._unanswered: list[FailedRow] = []
        self._answers: dict[str, dict[int, Reply]] = {}
        self._logps: dict[str, list[list[Tensor]]] = {}
        self._shares_vocabulary = self._has_exact_kl = False
        self._predicted: dict[str, Iterable[list[Predictions]]] = {}
        self._samples: list[list[Reply]] = []
        self._sample_logps: list[list[Tensor]] = []

    def _add(self, role: str, numbers: list[int], terms: Iterable[dict[str, Any]]) -> None:
        for number, own in zip(numbers, terms, strict=True):
            self.results[number].setdefault(role, {}).update(own)

    def _fail(self, reasons: Mapping[int, str], used_for: str) -> list[FailedRow]:
        failed: list[FailedRow] = []
        for number, reason in reasons.items():
            self.results[number]["failure"] = reason
            failed.append(place_of(self._rows.items[number].record) | {"used_for": used_for, "reason": reason})
        self._notes.add_failed(failed)
        return failed

    def _rendered(self, model: EvaluatedModel) -> list[Row]:
        return [model.render(0, self._rows.items[number].example)[0] for number in self.scored]

    def _requests(self, model: EvaluatedModel, draws: Iterable[str] = ("",)) -> list[Request]:
        return [model.request(self._rows.items[number].example, draw) for number in self.asked for draw in draws]

    def score(self, role: str, model: EvaluatedModel, progress: Progress) -> None:
        """Adds the loss and the accuracies. Call it for the model before the reference."""
        if not (model.local and self.scored):
            return
        from align.evaluation.likelihoods import of_rows, with_predictions

        rows, counter = self._rendered(model), partial(progress, f"Scoring rows, {role}")
        if self._has_exact_kl:
            logps, self._predicted[role] = with_predictions(model.local, rows, counter)
        else:
            logps = of_rows(model.local, rows, counter)
        self._logps[role] = logps
        likelihood = partial(per_example.likelihood, self._rows.kind)
        self._add(role, self.scored, map(likelihood, rows, logps))
        if role == "reference" and "model" in self._logps:
            self._add("model", self.scored, map(likelihood, rows, self._logps["model"], logps))

    def answer(self, role: str, model: EvaluatedModel, database: sqlite3.Connection, progress: Progress) -> None:
        """Adds a greedy answer, with its length and whether it ended in EOS."""
        caller = Caller(model.backend, Sampling(self._settings.max_new_tokens, 0.0), database)
        replies = caller.ask(self._requests(model), partial(progress, f"Answering, {role}"))
        self._notes.add_replies(caller, f"answers of the {role}", "samples.max_new_tokens")
        by_row = self._answers[role] = dict(zip(self.asked, replies, strict=True))
        failed = {number: reply.failure for number, reply in by_row.items() if reply.failure}
        self._unanswered += self._fail(failed, "answering")
        self._leave_out(failed)
        require_most(self._unanswered, len(self._unanswered) + len(self.asked))
        kept = (by_row[number] for number in self.asked)
        self._add(role, self.asked, (per_example.answer(r.text.strip(), stopped=not r.cut_off) for r in kept))

    def _leave_out(self, numbers: Container[int]) -> None:
        """The samples need no change: they are used again only if both models are local, and then no row fails."""
        for number in (number for number in self.asked if number in numbers):
            for name in per_example.answer("", stopped=True):
                self.results[number]["model"].pop(name, None)
        self.asked = [number for number in self.asked if number not in numbers]

    def sample(self, model: EvaluatedModel, database: sqlite3.Connection, progress: Progress) -> None:
        """Adds samples at temperature 1, with their diversity and entropy."""
        if not ((count := self._settings.draws) and self.asked):
            return
        requests = self._requests(model, [f"{self._seed} {at}" for at in range(count)])
        caller = Caller(model.backend, Sampling(self._settings.max_new_tokens, 1.0), database)
        replies = caller.ask(requests, partial(progress, "Sampling"))
        self._samples = [replies[start : start + count] for start in range(0, len(replies), count)]
        self._notes.add_replies(caller, "samples of the model", "samples.max_new_tokens")
        by_row = dict(zip(self.asked, self._samples, strict=True))
        # Self-BLEU rises with the number of samples, so a row needs all of them.
        failed = {number: reply.failure for number, own in by_row.items() for reply in own if reply.failure}
        require_most(self._fail(failed, "sampling"), len(self.asked))
        whole = [number for number in self.asked if number not in failed]
        self._add("model", whole, (per_example.diversity([r.spoken for r in by_row[number]]) for number in whole))
        if model.local:
            scores = self._score_samples(model, partial(progress, "Scoring samples, model"))
            self._sample_logps = [[sample[0] for sample in own] for own in scores]
            sums = ([sum(float(s[1].sum()) for s in own), sum(s.shape[1] for s in own)] for own in scores)
            self._add("model", self.asked, ({"entropy": entropy} for entropy in sums))

    def _score_samples(self, model: EvaluatedModel, progress: Counter) -> list[list["Tensor"]]:
        from align.evaluation.likelihoods import of_samples

        assert model.local
        return of_samples(model.local, self._requests(model), self._samples, progress)

    def prepare_kl(self, model: EvaluatedModel, reference: EvaluatedModel) -> None:
        """KL needs both to predict the same tokens. If they do, `score` keeps their predictions."""
        if not (model.local and reference.local):
            return
        self._shares_vocabulary = (
            model.local.template.tokenizer.get_vocab() == reference.local.template.tokenizer.get_vocab()
        )
        ours, theirs = (
            [s.ids[s.loss_mask].tolist() for s in sequences_of(self._rendered(own))] for own in (model, reference)
        )
        self._has_exact_kl = self._shares_vocabulary and ours == theirs
        if not self._has_exact_kl:
            log.warning(
                "KL on the rows is not measured, because the reference tokenizes their answers differently"
            )

    def measure_kl(self, reference: EvaluatedModel, progress: Progress) -> None:
        """Adds the exact KL on the rows' answers, and its estimate on the model's samples."""
        if self._predicted:
            from align.evaluation.likelihoods import counted, kl_of_rows

            rows, pop = self._rendered(reference), self._predicted.pop
            found = kl_of_rows(rows, pop("model"), counted(pop("reference"), rows, partial(progress, "KL")))
            self._add("model", self.scored, map(per_example.kl, found))
        if not (self._sample_logps and self._shares_vocabulary):
            return
        scores = self._score_samples(reference, partial(progress, "Scoring samples, reference"))
        # If its prompt is longer, the reference has room for less of a sample. Both are then scored up to there.
        theirs = [[sample[0] for sample in own] for own in scores]
        pairs = zip(self._sample_logps, theirs, strict=True)
        ours = [[a[: len(b)] for a, b in zip(*pair, strict=True)] for pair in pairs]
        self._add("model", self.asked, map(per_example.sampled_kl, ours, theirs))

    def rollout(self, number: int) -> Rollout:
        """A reward sees the row's own prompt, as the judge does."""
        item = self._rows.items[number]
        return Rollout(item.record, *item.as_input or (item.example, self.results[number].get("expected")))

    def reward(self, reward: Reward, folder: Path, progress: Progress) -> None:
        """Adds the reward of each greedy answer. A row without one on either side has none on both."""
        found = {}
        for done, (role, replies) in enumerate(self._answers.items()):
            progress("Scoring answers", done, len(self._answers))
            found[role] = reward.scores([self.rollout(n).with_reply(replies[n]) for n in self.asked], cache=folder)
        progress("Scoring answers", len(found), len(found))
        reward.unload()
        failed = {}
        for at, number in enumerate(self.asked):
            if unscored := [scores for scores in found.values() if scores.totals[at] is None]:
                failed[number] = unscored[0].feedback[at] or "the reward is None"
                continue
            for role, (totals, parts, feedback) in found.items():
                own = self.results[number][role]
                own["reward"] = [totals[at], 1]
                own |= {"reward_parts": {name: parts[name][at] for name in parts}} if len(parts) > 1 else {}
                own |= {"feedback": feedback[at]} if feedback[at] else {}
        require_most(self._fail(failed, "the reward"), len(self.asked))

    def judge(self, judge: Judge, against: str, database: sqlite3.Connection, progress: Progress) -> None:
        """Adds the win rate. The judge sees the row's own prompt, as a system prompt under test could sway it."""
        pairs = {}
        for number in self.asked:
            result, example = self.results[number], self._rows.items[number].example
            theirs = result["reference"]["answer"] if against == "reference" else result["expected"]
            ours, theirs = Reply(result["model"]["answer"]).spoken, Reply(theirs).spoken
            result["model"] |= {"win_rate": [0.5, 1], "length_gap": len(ours) - len(theirs)}
            if ours != theirs:
                pairs[number] = AnswerPair(example.as_chat().prompt, ours, theirs)
        found = dict(
            zip(pairs, judge.judge(list(pairs.values()), database, partial(progress, "Judging")), strict=True)
        )
        failed = {number: terms["failure"] for number, terms in found.items() if "failure" in terms}
        require_most(self._fail(failed, "judging"), max(len(pairs), min(len(self.asked), 2)))
        for number, terms in found.items():
            own = self.results[number]["model"]
            if number in failed:
                del own["win_rate"], own["length_gap"]
            else:
                own.update(terms)
