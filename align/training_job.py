"""A training recipe of any objective, from tokenized rows to a saved model and its metrics."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import torch

from align.config import stored_form
from align.evaluation.before_after import BeforeAfter
from align.evaluation.overlap import inherited_overlap, keep_prompts
from align.export.compatibility import write_config
from align.schedule import schedule_in_words
from align.training import budgeting, preview
from align.training.callbacks.best_step import BestStep
from align.training.callbacks.reporting import LimitRecorder, LoggingCallback, Trackers
from align.training.callbacks.saving import GracefulStop, TimedCheckpoints
from align.training.checkpoints import newest_complete, step_of
from align.training.gpu_fit import Fitting
from align.training.parallel import trainable_weights
from align.training.setup import TrainingSetup
from align.training.trainer import PackedTrainer
from align.training_inputs import TrainingInputs
from lmbase import processes
from lmbase.data import stats
from lmbase.data.rows import Row
from lmbase.data.splits import in_pieces, render_splits, show
from lmbase.errors import InputError, TrainingError
from lmbase.jobs import Job
from lmbase.models import saving
from lmbase.models.hub import STUB, locate_model
from lmbase.models.streamed import StreamedModel
from lmbase.progress import Progress
from lmbase.runs import ALL_NOTES, MERGED_BASE, ROW_RESULTS, Run, RunWriter
from lmbase.scoring.cache import LogpCache
from quant import fsdp

log = logging.getLogger(__name__)


class Measurement(Protocol):
    """Made before the model trains. `measure` comes afterwards, and gives the metrics and per-example results."""

    before: dict[str, Any]

    def measure(self) -> tuple[dict[str, Any], list[dict[str, Any]]]: ...


class TrainingJob(Job):
    uses_all_processes = True

    def __init__(self, inputs: TrainingInputs) -> None:
        recipe, source, data, limit_eval, names_date = inputs
        self.setup = TrainingSetup(recipe, source)
        self.template = self.setup.template
        self.data = render_splits(data, recipe.data, self.template, recipe.seed, limit_eval=limit_eval)
        self.setup.fit_to(self.data.train)
        self.recipe = recipe = self.setup.recipe
        self._check_lengths()
        if recipe.train.eval_kl and not self.data.held_out:
            raise InputError("`train.eval_kl` needs held-out rows, and there are none. Set `data.eval`.")
        if self.arguments.eval_strategy != "no" and not self.data.held_out:
            key = "load_best_model_at_end" if recipe.train.keeps_best else "eval_strategy"
            raise InputError(f"`train.{key}` needs held-out rows, and there are none. Set `data.eval`.")
        if metric := self.arguments.metric_for_best_model:
            self.setup.objective.check_selection(metric.removeprefix("eval_"), self.data.held_out)
        if recipe.lora and recipe.lora.fresh and not source.base:
            raise InputError(f"`lora.fresh` has no effect, because {recipe.model} is not an adapter. Remove it.")
        if names_date:
            self.template.check_prints_date()
        self._empty_model = preview.empty_model(self.setup)
        self._preview = preview.describe(self.setup, self._empty_model)
        self._preview["notes"] += self.setup.objective.notes(self.data.train)
        self._preview["notes"] += inherited_overlap(recipe.model, self.data.held_out)
        train = recipe.train.model_copy(update={"learning_rate": recipe.learning_rate})
        used = recipe.data.model_copy(
            update={"eval_limit": self.data.eval_limit, "template_date": self.template.day}
        )
        self.stored_recipe = stored_form(
            recipe.model_copy(update={"revision": source.revision, "train": train, "data": used})
        )
        self.data_record, self.model_fingerprint = self.data.as_json(), source.fingerprint()

    def _check_lengths(self) -> None:
        for rows in (self.data.train, self.data.held_out):
            self.setup.check_lengths(rows)

    @property
    def arguments(self) -> Any:
        return self.setup.arguments

    def begin(self) -> None:
        show(self.data)
        for sentence in self._preview["notes"]:
            log.info(sentence)
        log.info(schedule_in_words(budgeting.schedule(self.arguments, len(self.data.train))))

    def inspect(self, shown: int) -> dict[str, Any]:
        data, rows = self.data, self.data.not_held_out
        estimates = {"device": self.arguments.device.type} | budgeting.schedule(self.arguments, len(data.train))
        estimates["tokens"] = budgeting.tokens(self.arguments, data.train)
        return {
            "findings": {
                "train": stats.statistics_of(
                    rows.summaries(), list(data.held_out.summaries()), "tokens", self.setup.objective.data_kind
                )
            },
            "masks": stats.masks(rows[:shown], self.template.tokenizer, self.setup.objective.data_kind),
            "model": self._preview,
            "estimates": estimates | Fitting(self.setup, data.train).estimates(),
        }

    def write_stub(self, folder: RunWriter) -> dict[str, Any]:
        """The model's folder without its weights, and the few metrics that a later recipe reads."""
        model = self._empty_model
        with folder.new_folder("model") as path:
            (model.active_peft_config if self.recipe.lora else model.config).save_pretrained(path)
            self._save_tokenizer(path)
            (path / STUB).write_text(str(path), encoding="utf-8")  # for a fingerprint of its own
        folder.record(paths=self._choices())
        train = {"rows": len(self.data.train), "steps": budgeting.steps(self.arguments, len(self.data.train))[0]}
        return {"train": train} | ({"eval": {}} if self.data.held_out else {})

    def run(self, folder: RunWriter, progress: Progress) -> dict[str, Any]:
        """Trains, from the newest checkpoint if there is one. The first process returns the metrics."""
        setup, rows = self.setup, self.data.train
        if checkpoint := processes.from_first(partial(self._find_start, folder)):
            setup.resume(processes.from_first(lambda: Run(folder.path).record["paths"]))
        if self.recipe.lora and self.recipe.lora.fresh:
            processes.on_first(partial(self._write_merged_base, folder, is_resumed=bool(checkpoint)))
            trusts = self.recipe.trust_remote_code
            setup.source = locate_model(str(folder.path.resolve() / MERGED_BASE), trust_remote_code=trusts)
        trainer = self._trainer(rows, folder)
        self._record_paths(trainer, folder)
        # A sharded model computes only when every process takes part.
        measuring = processes.in_all if self.arguments.fsdp else processes.on_first
        before_after = measuring(partial(self._before_after, trainer, progress))
        if getattr(self.arguments, "precompute_ref_log_probs", False):
            scored = trainer.rows_for_reference()
            LogpCache(trainer.scorer).fill(scored, lambda done: progress("Reference", done, len(rows)))
        trainer.add_callback(trackers := Trackers(trainer, before_after.before if before_after else {}))
        with trackers.kept_open():
            train = self._train(trainer, checkpoint, folder, progress)
            trainer.optimizer.state.clear()  # The samples and the held-out rows can use its memory.
            metrics = measuring(partial(self._conclude, trainer, before_after, folder)) or {}
            trackers.log(metrics.get("eval", {}), "best/" * ("kept_step" in train))
        return {"train": train} | metrics

    def _trainer(self, rows: Sequence[Row], folder: RunWriter) -> PackedTrainer:
        return self.setup.trainer(self.setup.load(rows), rows, in_pieces(self.data.eval))

    def _before_after(self, trainer: PackedTrainer, progress: Progress) -> Measurement:
        return BeforeAfter(self.recipe, self.data, self.template, trainer.scorer, progress)

    def _write_merged_base(self, folder: RunWriter, *, is_resumed: bool) -> None:
        """A fresh adapter's base is saved with the run, so that peft and vLLM can load the adapter too."""
        if is_resumed and (folder.path / MERGED_BASE).is_dir():
            return
        source = self.setup.source
        log.info(f"Merging {source.name} into its base, for the new adapter to start from")
        if self.recipe.quant:
            # Added to weights that lie on the quantizer's grid, the earlier update would be rounded away.
            source = replace(source, quant=None)
            log.warning("The merged model is quantized anew, so this run starts from a slightly different model")
        streamed = StreamedModel(source)
        with folder.new_folder(MERGED_BASE) as path:
            streamed.write(path, torch.float32)
            write_config(path, streamed.plain, "float32", [source.weights])
            streamed.plain.generation_config.save_pretrained(path)
            self._save_tokenizer(path)
            saving.finish_folder(path, [source, source.weights])

    def _find_start(self, folder: RunWriter) -> Path | None:
        checkpoint = newest_complete(folder.checkpoints)
        folder.rewind_log(step_of(checkpoint))
        if self.data.has_unlisted_notes:
            folder.write_lines(ALL_NOTES, self.data.all_notes())
        folder.log("resumed" if checkpoint else "started", step=step_of(checkpoint))
        if checkpoint:
            log.info(f"Resuming from step {step_of(checkpoint)}")
        return checkpoint

    def _conclude(
        self, trainer: PackedTrainer, before_after: Measurement | None, folder: RunWriter
    ) -> dict[str, Any]:
        assert before_after
        fsdp.reshard(trainer.scorer)
        weights = map(fsdp.local, trainable_weights(trainer.model))
        if not all(processes.gather(all(weight.isfinite().all() for weight in weights))):
            raise TrainingError("The last step left weights that are not finite. Lower the learning rate.")
        metrics, results = before_after.measure()
        with folder.new_folder("model") as path:
            self._save(trainer, path)
        keep_prompts(folder, self.data.train)
        folder.write_lines(ROW_RESULTS, results)
        for warning in metrics.get("warnings", ()):
            log.warning(warning)
        return metrics

    def _basis(self) -> dict[str, str]:
        """What another run must share with this one, for their metrics to be comparable."""
        source = self.setup.source
        held_in = self._choices()["quant"] if self.recipe.lora else source.quant
        return {"reference": replace(source, quant=held_in).identity}

    def _record_paths(self, trainer: PackedTrainer, folder: RunWriter) -> None:
        paths, source = self._paths(trainer), self.setup.source
        base = {"base_fingerprint": source.weights.fingerprint()} if self.recipe.lora else {}
        folder.record(paths=paths, basis=self._basis(), **base)
        log.info(
            f"Training {paths['trainable_weights']:,} parameters on {paths['device']} in {paths['precision']}"
            + " mixed precision" * (paths["precision"] != "float32")
            + " with activation checkpointing" * paths["activation_checkpointing"]
            + f". Micro-batches are {paths['scoring']}, with {paths['attention']} attention and a token budget of "
            f"{paths['token_budget']:,}"
            + ". The decoder blocks are compiled, which takes a minute or two at first"
            * paths.get("compiled", False)
        )
        gpus = torch.cuda.device_count() if self.arguments.device.type == "cuda" else 0
        if processes.count() == 1 and gpus > 1:
            log.info(
                f"This machine has {gpus} GPUs, and this run uses one. To use them all, start it with "
                f"`torchrun --nproc-per-node {gpus} -m trimtab run` in place of `trimtab run`"
            )
        if processes.count() > 1:
            size = trainer.get_total_train_batch_size(self.arguments)
            log.info(f"{processes.count()} processes share each step of {size} rows, with {paths['parallel']}")

    def _choices(self) -> dict[str, Any]:
        quant = self.recipe.quant
        choices = {"quant": quant and quant.method, "rendering": "chat" if self.data.uses_template else "text"}
        return choices | (
            {} if self.setup.source.has_first_defaults else {"architecture": self._preview["architecture"]}
        )

    def _paths(self, trainer: PackedTrainer) -> dict[str, Any]:
        return trainer.scorer.describe() | {
            "device": str(trainer.scorer.device),
            "precision": _name_of(trainer.scorer.dtype),
            **({"frozen_precision": _name_of(self.setup.frozen_dtype)} if self.recipe.lora else {}),
            "activation_checkpointing": bool(self.arguments.activation_checkpointing),
            **self._choices(),
            **({"halo": trainer.model.halo_report} if self.setup.halo else {}),
            **({"parallel": "FSDP" if self.arguments.fsdp else "DDP"} if processes.count() > 1 else {}),
            "trainable_weights": sum(weight.numel() for weight in trainable_weights(trainer.model)),
        }

    def _train(
        self, trainer: PackedTrainer, checkpoint: Path | None, folder: RunWriter, progress: Progress
    ) -> dict[str, Any]:
        settings, stop = self.recipe.train, GracefulStop()
        logger = LoggingCallback(folder, progress, trainer.step_zero)
        if settings.keeps_best:
            trainer.add_callback(best := BestStep(settings.early_stopping_patience))
        if settings.save_strategy == "steps" and settings.save_steps is None:
            trainer.add_callback(TimedCheckpoints())
        if settings.save_strategy != "no":
            trainer.add_callback(stop)
        trainer.add_callback(logger)
        trainer.add_callback(LimitRecorder(folder, partial(self._paths, trainer)))
        with stop.listening():
            trainer.train(checkpoint)
        losses = {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
        return {
            "loss": fmean(losses.values(), [step - last for last, step in pairwise([0, *losses])]),
            "steps": trainer.state.global_step,
            "rows": len(self.data.train),
            "seconds": round(logger.seconds, 3),
        } | (best.restore(trainer) if settings.keeps_best else {})

    def _save(self, trainer: PackedTrainer, path: Path) -> None:
        model = trainer.model
        model.config.use_cache = True  # The trainer turned it off.
        (trainer.save_shards if self.arguments.fsdp else model.save_pretrained)(path)
        if processes.rank() == 0:
            model.generation_config.save_pretrained(path)
            self._save_tokenizer(path)
            saving.finish_folder(path, [self.setup.source, self.setup.source.weights])

    def _save_tokenizer(self, path: Path) -> None:
        tokenizer = self.template.tokenizer
        if self.data.uses_template:
            tokenizer.chat_template = self.template.source
        tokenizer.save_pretrained(path)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
