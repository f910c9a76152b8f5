"""An online recipe as a training job, with its reward, its prompts and its own held-out measurements."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from transformers import TrainerCallback

from align.objectives.online import OnlineRecipe
from align.online import symptoms
from align.online.held_out import HeldOutRewards
from align.online.prompts import PromptTable
from align.online.sampling import Rewarded
from align.online.trainer import OnlineTrainer
from align.training.trainer import PackedTrainer
from align.training_inputs import TrainingInputs
from align.training_job import TrainingJob
from lmbase import processes
from lmbase.data.records import place_of
from lmbase.data.rendering import question_of
from lmbase.data.rows import Row
from lmbase.errors import InputError
from lmbase.progress import Progress
from lmbase.rewards.reward import Reward
from lmbase.runs import RunWriter

log = logging.getLogger(__name__)
_SHOWN_STEPS, _SHOWN_CHARACTERS = 10, 1000


class OnlineJob(TrainingJob):
    recipe: OnlineRecipe

    def __init__(self, inputs: TrainingInputs, reward: Reward) -> None:
        super().__init__(inputs)
        self._reward, self.extra_record = reward, reward.record
        self.stored_recipe["reward"] = reward.stored
        self._preview["notes"] += reward.notes
        self._preview["notes"] += self._crowded_prompts()
        data, recipe, context = self.data, self.recipe, self.setup.context
        train, held = (
            PromptTable(own.rows.table, own.report.schema, recipe.generation, context)
            for own in (data.sources["train"], data.sources.get("eval", data.sources["train"]))
        )
        reward.check(chain(train.rollouts(data.train.distinct()), held.rollouts(data.held_out)))
        self.data = replace(data, train=train.groups(data.train), held_out=held.groups(data.held_out))
        if recipe.generation.eval_n != type(recipe.generation)().eval_n and not data.held_out:
            raise InputError("`generation.eval_n` has no effect, because no rows are held out. Remove it.")

    @property
    def _longest_prompt(self) -> int:
        """The prompt length to advise. It leaves room for a whole answer, but is at least half the context."""
        context = self.setup.context or 0
        return max(context - self.recipe.generation.max_new_tokens, context // 2)

    def _check_lengths(self) -> None:
        for rows in (self.data.train, self.data.held_out):
            self.setup.check_lengths(rows, self._longest_prompt)

    def _crowded_prompts(self) -> list[str]:
        if not (context := self.setup.context):
            return []
        rows = chain(self.data.train.distinct().summaries(), self.data.held_out.summaries())
        roomy = context - self.recipe.generation.max_new_tokens
        lengths = [row.lengths[0] for row in rows if row.lengths[0] > roomy]
        if max(lengths, default=0) <= self._longest_prompt:
            return []
        return [
            f"Prompts that leave less than `generation.max_new_tokens` of the model's context length of "
            f"{context:,}: {len(lengths):,}. Their answers are cut off sooner, the shortest after "
            f"{context - max(lengths):,} tokens. To truncate the prompts instead, set "
            f"`data.max_length: {self._longest_prompt}`."
        ]

    def _trainer(self, rows: Sequence[Row], folder: RunWriter) -> PackedTrainer:
        sampling, template = self.recipe.generation, self.template
        kind = partial(OnlineTrainer, reward=self._reward, sampling=sampling, template=template, cache=folder.path)
        trainer = self.setup.trainer(self.setup.load(rows), rows, self.data.eval, kind)
        assert isinstance(trainer, OnlineTrainer)
        trainer.add_callback(_SampleWatcher(trainer, folder))
        return trainer

    def _before_after(self, trainer: PackedTrainer, progress: Progress) -> HeldOutRewards:
        assert isinstance(trainer, OnlineTrainer)
        return HeldOutRewards(trainer, self.recipe.samples.count, self.data.overlap, progress)

    def _basis(self) -> dict[str, str]:
        """Rewards of answers that were sampled in other ways cannot be compared."""
        sampling = self.recipe.generation
        how = f"temperature {sampling.temperature:g}, {sampling.max_new_tokens} tokens"
        return super()._basis() | {"reward": f"{self._reward.identity}, {how}"}


def _spread(group: Rewarded) -> float:
    return float(np.ptp(group.scored)) if len(group.scored) else -1.0


class _SampleWatcher(TrainerCallback):
    """Now and then it logs one prompt's best and worst answer. It gives each warning as soon as that applies."""

    def __init__(self, trainer: OnlineTrainer, folder: RunWriter) -> None:
        self._trainer, self._folder, self._warned = trainer, folder, set[str]()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = state.global_step
        if step in (1, state.max_steps) or step % max(state.max_steps // _SHOWN_STEPS, 1) == 0:
            prompt, own = max(self._trainer.latest, key=lambda pair: _spread(pair[1]))
            order = [at for at in np.argsort(own.rewards).tolist() if not np.isnan(own.rewards[at])] or [0]
            answers = {
                name: {"text": own.completions[at].text, "reward": None if np.isnan(reward) else float(reward)}
                for name, at in (("best", order[-1]), ("worst", order[0]))
                for reward in [own.rewards[at]]
            }
            question = question_of(prompt.rollout.example)[-_SHOWN_CHARACTERS:]
            self._folder.log("samples", step=step, **place_of(prompt), prompt=question, **answers)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == state.max_steps or not processes.is_first():  # The results repeat every warning.
            return
        for cause, warning in symptoms.of_log(state.log_history).items():
            if cause not in self._warned:
                self._warned.add(cause)
                log.warning(f"After {state.global_step} steps: {warning}")
