"""The reward of an online run's answers to held-out prompts, before it trains and after."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from torch import Tensor

from align.objectives.groups import Group
from align.online import symptoms
from align.online.sampling import Rewarded
from align.online.trainer import OnlineTrainer
from lmbase.data.records import Record, place_of
from lmbase.data.rendering import question_of
from lmbase.data.rows import PROMPTS, Tokens, sequences_of
from lmbase.metrics import intervals, per_example
from lmbase.progress import Progress

Terms = dict[str, Any]


class HeldOutRewards:
    """Create it before the model trains, and call `measure` afterwards. Both times use the same seeds."""

    def __init__(self, trainer: OnlineTrainer, shown: int, overlap: Sequence[Record], progress: Progress) -> None:
        self._trainer, self._shown, self._overlap, self._progress = trainer, shown, overlap, progress
        self._prompts: list[Group] = trainer.eval_dataset or []
        self._results = [_new_result(prompt) for prompt in self._prompts]
        self.before, self._at_start = self._answer("reference", "before") if self._prompts else ({}, {})

    def measure(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Returns the metrics and the per-example results."""
        warnings = symptoms.of_log(self._trainer.state.log_history, is_finished=True)
        if not self._prompts:
            return {"warnings": list(warnings.values())}, []
        after, at_end = self._answer("model", "after")
        change = intervals.differences(self._results)
        warnings |= symptoms.degeneration(self._at_start, at_end)
        samples = [
            place_of(prompt)
            | {"prompt": question_of(prompt.rollout.example)}
            | {"before": result["reference"]["answer"], "after": result["model"]["answer"]}
            for prompt, result in islice(zip(self._prompts, self._results, strict=True), self._shown)
        ]
        metrics = {"before": self.before, "eval": after, "change": change, "samples": samples}
        unscored = symptoms.unscored(self._at_start, at_end)
        metrics |= {"warnings": [*warnings.values(), *unscored, *_losses_of_reward(change)]}
        return metrics | {"trained_on": list(map(place_of, self._overlap))}, self._results

    def _answer(self, role: str, when: str) -> tuple[dict[str, Any], symptoms.Statistics]:
        prompts = self._prompts
        sampled, greedy = self._trainer.answer_held_out(
            prompts, lambda done: self._progress(f"Held-out prompts, {when}", done, len(prompts))
        )
        of_tokens = self._of_tokens(sampled, is_trained=role == "model")
        for result, own, best, terms in zip(self._results, sampled, greedy, of_tokens, strict=True):
            texts, count = [answer.text for answer in own.completions], len(own.completions)
            result[role] = terms | _reward("reward", own) | _reward("greedy_reward", best)
            result[role] |= {"answer": best.completions[0].text, "draws": texts}
            result[role]["answer_tokens"] = [sum(len(answer.ids) for answer in own.completions), count]
            result[role]["stop_rate"] = [sum(answer.stopped for answer in own.completions) / count, 1]
        return {"rows": len(prompts)} | intervals.summary(self._results, role), symptoms.statistics_of(sampled)

    def _of_tokens(self, sampled: list[Rewarded], *, is_trained: bool) -> list[Terms]:
        """The entropy along each prompt's samples and, once the model has trained, its KL from the reference."""
        scorer, reference = self._trainer.scorer, self._trainer.reference
        assert reference
        groups = [own.in_group(prompt, own.rewards) for prompt, own in zip(self._prompts, sampled, strict=True)]
        singles, theirs = [single for group in groups for single in group.one_by_one()], dict[Tokens, Tensor]()
        with self._trainer.tempered():
            ours = dict(zip(sequences_of(singles), scorer.logps(singles, describe=True), strict=True))
            for batch, logps in scorer.in_batches(singles if is_trained else [], reference.compute):
                theirs.update(zip(sequences_of(batch), logps, strict=True))
        found = []
        for sequences in (group.sequences for group in groups):
            logps, entropies = ([ours[sequence][at] for sequence in sequences] for at in (0, 1))
            terms = {"entropy": [sum(float(own.sum()) for own in entropies), sum(map(len, entropies))]}
            found.append(terms | (per_example.sampled_kl(logps, [theirs[s] for s in sequences]) if theirs else {}))
        return found


def _new_result(prompt: Group) -> dict[str, Any]:
    result = per_example.new_result(prompt, prompt.rollout.example, PROMPTS, has_answer=False)
    return result | ({} if prompt.rollout.expected is None else {"expected": prompt.rollout.expected})


def _reward(name: str, answers: Rewarded) -> Terms:
    scored = answers.scored
    return {name: [float(scored.sum()), len(scored)]} if len(scored) else {}


def _losses_of_reward(change: dict[str, Any]) -> Iterator[str]:
    if (interval := change.get("reward_interval")) and interval[1] < 0:
        yield (
            f"The held-out reward fell by {-change['reward']:.3g}, so training made the model worse. Lower the "
            "learning rate, or raise `loss.beta`."
        )
