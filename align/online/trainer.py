"""The packed trainer, with each step's answers sampled first.

A step is one round of sampling, however often it then updates the weights. Its samples are seeded by its number.
So no sample outlives its step, and a checkpoint needs to hold none.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_utils import EvalLoopOutput

from align.objectives.groups import Group
from align.objectives.online import GroupSampling, Online
from align.online.sampling import Rewarded, RewardedSampler
from align.online.symptoms import statistics_of
from align.training.accumulator import MetricAccumulator
from align.training.trainer import Batch, PackedTrainer
from lmbase.data.rows import Row
from lmbase.data.templates import Template
from lmbase.errors import TrainingError, UserCodeError
from lmbase.generation import Sampler
from lmbase.patching import patched
from lmbase.rewards.reward import Reward

# A CPU's default token budget is chosen for speed. Its memory allows a group this many tokens of answers.
_CPU_ANSWER_TOKENS = 2048
_HELD_OUT_ROWS_AT_ONCE = 64
_TRAINING, _HELD_OUT = 0, 1  # in a seed
_OWES_EVALUATION = "owes_evaluation"  # in a checkpoint that was written because its evaluation failed


class OnlineTrainer(PackedTrainer):
    _objective: Online

    def __init__(
        self,
        *args: Any,
        reward: Reward,
        sampling: GroupSampling,
        template: Template,
        cache: Path | None,
        **kwargs: Any,
    ) -> None:
        """Its rows are `Group` objects. `cache` is the folder for a judge's replies."""
        super().__init__(*args, **kwargs)
        self._reward, self.sampling, self._template, self._cache = reward, sampling, template, cache
        self.latest: list[tuple[Group, Rewarded]] = []  # the last step's samples

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.scorer, self._template)

    @property
    def _sample(self) -> RewardedSampler:
        length, log_metric = self.sampling.max_new_tokens, self._accumulator.add_number
        return RewardedSampler(self._sampler, self._reward, length, self._cache, self.state, log_metric)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.add_callback(_EvaluationRepeater(self))  # last, as the others must have begun
        return super().train(*args, **kwargs)

    def repeat_failed_evaluation(self) -> None:
        if self._saved.values.pop(_OWES_EVALUATION, False) and self.args.eval_strategy != "no":
            self.evaluate_now()

    @contextmanager
    def _keeping_steps(self, **to_save: float) -> Iterator[None]:
        """If sampling or the reward fails, it does so in every process, though not always with the same error."""
        try:
            yield
        except Exception as error:
            if self.is_in_train and not isinstance(error, TrainingError):  # After that, the weights are no good.
                self._saved.values.update(to_save)
                self.checkpoint_now()
            raise

    def tempered(self) -> AbstractContextManager[None]:
        """The policy that trains is the one that is sampled from, and the reference has the same temperature."""
        return patched(self.scorer, temperature=self.sampling.temperature)

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: int | None = None) -> Tensor:
        if not inputs["rows"]:
            return super().training_step(model, inputs)
        batch, losses = {"rows": self._sampled_groups(_groups(inputs["rows"]))}, list[Tensor]()
        with self.tempered():
            for _ in range(self._objective.settings.num_iterations):
                if losses:
                    self.update_weights()  # `Trainer` makes the last update.
                losses.append(super().training_step(model, batch))
        return torch.stack(losses).mean()

    def _sampled_groups(self, prompts: list[Group]) -> list[Row]:
        objective, seed = self._objective, [self.args.seed, _TRAINING, self.state.global_step]
        getattr(self.optimizer, "train", lambda: None)()  # A schedule-free optimizer swaps the weights.
        with self._keeping_steps():
            found = self._sample(prompts, self.sampling.n, self.sampling.temperature, seed)
        rewards, saved = np.stack([own.rewards for own in found]), self._saved.values
        targets = objective.targets(rewards, saved)
        for name, value in (statistics_of(found) | objective.label_metrics(rewards, saved)).items():
            self._accumulator.add_number(name, value)
        self.latest = list(zip(prompts, found, strict=True))
        return [own.in_group(prompt, theirs) for (prompt, own), theirs in zip(self.latest, targets, strict=True)]

    def _probe_memory(self) -> None:
        with self.tempered():
            super()._probe_memory()

    def _in_pieces(self, rows: list[Row]) -> list[Row]:
        """A group that is over the token budget is split, and each of its pieces repeats the prompt."""
        scorer, pieces = self.scorer, list[Row]()
        is_roomy = self.args.device.type == "cpu" and self.args.token_budget is None
        for group in _groups(rows):
            limit, start = len(group.prompt) + _CPU_ANSWER_TOKENS if is_roomy else scorer.token_budget, 0
            for stop in range(1, len(group.answers)) if scorer.size([group]) > limit else ():
                if scorer.size([group.piece(start, stop + 1)]) > limit:
                    pieces.append(group.piece(start, stop))
                    start = stop
            pieces.append(group.piece(start, len(group.answers)))
        return pieces

    def _micro_batches(self, rows: list[Row]) -> list[tuple[list[Row], bool]]:
        """All of a group stays in one process. If BPO's groups are split, their log-ratios are found first."""
        pieces = self._in_pieces(self.parallel.own_rows(rows, self.scorer))
        split: list[Row] = [
            piece for piece in _groups(pieces) if self._objective.is_pairwise and not piece.is_whole
        ]
        for batch in self.scorer.micro_batches(split):
            ratios = iter(self.log_ratios(batch))
            for piece in _groups(batch):
                piece.log_ratios.update((at, next(ratios)) for at in piece.positions)
        return [(batch, True) for batch in self.scorer.micro_batches(pieces)]

    def log_ratios(self, batch: list[Row]) -> list[Tensor]:
        """Of each answer of a micro-batch, without gradients."""
        assert self.reference
        pairs = zip(self.scorer.logps(batch), self.reference.compute(batch), strict=True)
        return [(ours - theirs).sum() for ours, theirs in pairs]

    def _fits(self, work: Callable[[], None], rows: list[Row]) -> bool:
        return super()._fits(work, [single for group in _groups(rows) for single in group.one_by_one()])

    def answer_held_out(
        self, prompts: Sequence[Group], progress: Callable[[int], None] = lambda done: None
    ) -> tuple[list[Rewarded], list[Rewarded]]:
        """Sampled answers, with the same seeds whenever it is called, and greedy ones."""
        sampled, greedy, sampling = list[Rewarded](), list[Rewarded](), self.sampling
        for start in range(0, len(prompts), _HELD_OUT_ROWS_AT_ONCE):
            own, seed = prompts[start : start + _HELD_OUT_ROWS_AT_ONCE], [self.args.seed, _HELD_OUT, start]
            progress(start)
            sampled += self._sample(own, sampling.eval_n, sampling.temperature, seed)
            greedy += self._sample(own, 1, 0.0, seed)
        progress(len(prompts))
        return sampled, greedy

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        getattr(self.optimizer, "eval", lambda: None)()
        with self._keeping_steps(**{_OWES_EVALUATION: 1}), patched(self, _accumulator=MetricAccumulator()):
            sampled, greedy = map(statistics_of, self.answer_held_out(self.eval_dataset))
            means = self._means() | sampled | ({"greedy_reward": greedy["reward"]} if "reward" in greedy else {})
            followed = (self.args.metric_for_best_model or "").removeprefix("eval_")
            if followed in self._objective.selection_metrics and followed not in means:
                raise UserCodeError(
                    f"The best step or the schedule follows the held-out `{followed}`, but the reward was None "
                    "for all those answers. Give them a number, then run the same command to go on."
                )
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in means.items()}
        return EvalLoopOutput(
            predictions=None, label_ids=None, metrics=metrics, num_samples=len(self.eval_dataset)
        )


class _EvaluationRepeater(TrainerCallback):
    def __init__(self, trainer: OnlineTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trainer.repeat_failed_evaluation()


def _groups(rows: Sequence[Row]) -> list[Group]:
    return [row for row in rows if isinstance(row, Group)]
