"""An `sft` or `bpo` recipe, from rendered rows to a saved model and its figures."""

import logging
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from align import cost
from align.callbacks import GracefulStop, Journal, TimedCheckpoints
from align.checkpoints import newest_whole, step_of
from align.config import BPORecipe, TuningRecipe
from align.evaluation.change import Change
from align.evaluation.overlap import keep_prompts
from align.trainer import PackedTrainer
from align.tuner import Tuner
from lmbase.data import survey
from lmbase.data.splits import in_pieces, render_splits
from lmbase.data.tables import Table
from lmbase.errors import InputError, TrainingError
from lmbase.hub import ModelSource
from lmbase.progress import Progress
from lmbase.runs import OUTCOMES, Run, RunWriter
from lmbase.scoring.cache import LogpCache

log = logging.getLogger(__name__)


class TuningJob:
    """Making one checks all that can be checked without weights, and writes nothing."""

    def __init__(self, recipe: TuningRecipe, source: ModelSource, tables: dict[str, Table]) -> None:
        self.recipe, self.tuner = recipe, Tuner(recipe, source)
        self.arguments, self.template = self.tuner.arguments, self.tuner.template
        self.data = render_splits(tables, recipe.data, self.template, recipe.seed)
        self.tuner.check_lengths(self.data.train + self.data.eval)
        if recipe.train.eval_kl and not self.data.eval:
            raise InputError("`train.eval_kl` needs held-out rows, and there are none. Set `data.eval`.")
        if self.arguments.eval_strategy != "no" and not self.data.eval:
            raise InputError("`train.eval_strategy` needs held-out rows, and there are none. Set `data.eval`.")

    def inspect(self, shown: int) -> dict[str, Any]:
        data, pairs = self.data, isinstance(self.recipe, BPORecipe)
        held = set(data.eval)
        rows = [row for row in data.ledgers["train"].rows if row not in held]
        train, test = ([survey.seen_in(row, pairs=pairs) for row in part] for part in (rows, data.eval))
        return {
            "findings": {"train": survey.survey(train, test, "tokens")},
            "masks": survey.masks(rows[:shown], self.template.tokenizer, pairs=pairs),
            "estimates": cost.estimate(self.tuner, data.train),
        }

    def run(self, folder: RunWriter, progress: Progress) -> dict[str, Any]:
        """Trains, from the newest checkpoint if there is one, and returns the metrics."""
        checkpoint = newest_whole(folder.checkpoints)
        folder.rewind_log(step_of(checkpoint))
        folder.log("resumed" if checkpoint else "started", step=step_of(checkpoint))
        if checkpoint:
            log.info(f"Resuming from step {step_of(checkpoint)}")
        tuner = self.tuner
        if checkpoint and tuner.halo:
            tuner.halo = replace(tuner.halo, kernel=Run(folder.path).record["paths"]["halo"]["kernel"])
        trainer = tuner.trainer(tuner.load(self.data.train), self.data.train, in_pieces(self.data.eval))
        paths = self._paths(trainer)
        held_in = paths["quant"] if self.recipe.lora else tuner.source.quant
        folder.record(paths=paths, basis={"reference": replace(tuner.source, quant=held_in).identity})
        log.info(
            f"{paths['trainable_weights']:,} weights train, on {paths['device']} in {paths['precision']}; "
            f"scoring is {paths['scoring']}, {paths['token_budget']} tokens at a time"
        )

        change, rows = Change(self.recipe, self.data, self.template, trainer.scorer, progress), self.data.train
        if getattr(self.arguments, "precompute_ref_log_probs", False):
            LogpCache(trainer.scorer).logps(rows, progress=lambda done: progress("Reference", done, len(rows)))

        train = self._train(trainer, checkpoint, folder, progress)
        if not all(weight.isfinite().all() for weight in trainer.model.parameters() if weight.requires_grad):
            raise TrainingError("The last step left weights that are not finite. Lower the learning rate.")
        metrics, outcomes = change.measure()
        with folder.new_folder("model") as path:
            self._save(trainer.model, path)
        ledger, used = self.data.ledgers["train"], {row.topic for row in rows}
        keep_prompts(folder, ledger.examples([row for row in ledger.rows if row.topic in used]))
        folder.write_lines(OUTCOMES, outcomes)
        for warning in metrics.get("warnings", ()):
            log.warning(warning)
        return {"train": train} | metrics

    def _paths(self, trainer: PackedTrainer) -> dict[str, Any]:
        return trainer.scorer.describe() | {
            "device": str(trainer.scorer.device),
            "precision": str(trainer.scorer.dtype).removeprefix("torch."),
            "quant": self.recipe.quant and self.recipe.quant.method,
            **({"halo": trainer.model.halo_report} if self.tuner.halo else {}),
            "rendering": "chat" if self.data.uses_template else "text",
            "trainable_weights": sum(w.numel() for w in trainer.model.parameters() if w.requires_grad),
        }

    def _train(
        self, trainer: PackedTrainer, checkpoint: Path | None, folder: RunWriter, progress: Progress
    ) -> dict[str, Any]:
        settings, journal, stop = self.recipe.train, Journal(folder, progress, trainer.step_zero), GracefulStop()
        if settings.save_strategy == "steps" and settings.save_steps is None:
            trainer.add_callback(TimedCheckpoints())
        if settings.save_strategy != "no":
            trainer.add_callback(stop)
        trainer.add_callback(journal)
        with stop.listening():
            trainer.train(checkpoint)
        return {
            "loss": fmean(entry["loss"] for entry in trainer.state.log_history if "loss" in entry),
            "steps": trainer.state.global_step,
            "rows": len(self.data.train),
            "seconds": round(journal.seconds, 3),
        }

    def _save(self, model: Any, path: Path) -> None:
        tokenizer = self.template.tokenizer
        if self.data.uses_template:
            tokenizer.chat_template = self.template.source
        model.config.use_cache = True  # The trainer turned it off.
        model.save_pretrained(path)
        model.generation_config.save_pretrained(path)
        tokenizer.save_pretrained(path)
