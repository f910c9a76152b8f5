"""Every override of a private method of transformers' `Trainer`, for HALO, FSDP and verified checkpoints.

pyproject.toml pins the minor version of transformers that this file is tested against.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import torch
from accelerate.utils import gather_object
from torch import nn
from transformers import PreTrainedModel, Trainer
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME

from align.optimizers.hook import clip_smoothly
from align.training import sharded_files
from align.training.checkpoints import TrimtabCheckpoint, newest_complete, step_of, with_kernel_kept
from align.training.parallel import DataParallel, ParallelStrategy, check_sharding, shard
from lmbase import processes
from lmbase.errors import InputError
from lmbase.models import halo, saving
from lmbase.patching import patched
from quant import HaloConfig, fsdp
from quant.linear import arithmetic


class CheckpointPart(Protocol):
    """More tensors that a resume needs. The first process saves them before the checkpoint is complete."""

    def save(self, checkpoint: Path) -> None: ...

    def load(self, checkpoint: Path) -> None: ...


class TrainerBridge(Trainer):
    """List it after a trainer of TRL, so that it gets the model with its adapters, before that moves to a GPU."""

    parallel: ParallelStrategy | None = None  # Without one, transformers deals out the rows and runs DDP.
    _halo_config: HaloConfig | None = None
    _root: nn.Module | None = None  # of FSDP, once the model is sharded
    _has_trained = False
    _checkpoint_parts: tuple[CheckpointPart, ...] = ()

    def __init__(self, model: Any, args: Any, **kwargs: Any) -> None:
        config = with_kernel_kept(self._halo_config, args)
        self._halo_config = halo.prepare(
            model, config, args.device, by_block=bool(args.fsdp), is_compiled=bool(args.torch_compile)
        )
        saving.keep_savable(model)
        super().__init__(model, args, **kwargs)
        if args.fsdp:
            self._check_sharding()
        step_rows = self.get_total_train_batch_size(args)
        self._stamp = TrimtabCheckpoint(halo=arithmetic(self.model), step_rows=step_rows)
        self.add_callback(self._stamp)

    def _starting_weights(self) -> str | None:
        """A digest of the weights that a checkpoint depends on but does not hold. Called before one is loaded."""
        return None

    def _make_root(self) -> nn.Module:
        """Shards the model, and returns the module that every pass enters through."""
        model: nn.Module = self.model
        self._shard(model)
        return model

    def _shard(self, root: nn.Module) -> None:
        self._check_sharding()
        shard(root, self.model, self.args)
        self._root = root

    def _check_sharding(self) -> None:
        has_own_optimizer = bool(self.optimizer or self.optimizer_cls_and_kwargs)
        check_sharding(self.args, has_own_optimizer, bool(getattr(self.model, "hf_quantizer", None)))

    def _reshard(self) -> None:
        """Under FSDP, shards the model or frees its gathered weights. Every process must call it."""
        if self.args.fsdp:
            fsdp.reshard(self._make_root() if self._root is None else self._root)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint or None
        self._reshard()
        if not (self.args.fsdp and self._has_trained):
            self._stamp.start = self._starting_weights()
        elif checkpoint:
            raise InputError("This trainer's sharded model has already trained. Make a new trainer to resume.")
        if checkpoint is True and (checkpoint := newest_complete(Path(self.args.output_dir))) is None:
            raise InputError(f"{self.args.output_dir} holds no complete checkpoint to resume from.")
        if checkpoint is not None:
            self._stamp.check(Path(checkpoint))
            for part in self._checkpoint_parts:
                part.load(Path(checkpoint))
        self._has_trained = True
        return super().train(checkpoint and str(checkpoint), *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._reshard()
        return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        self._reshard()
        return super().predict(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        with patched(self.args, fsdp_plugin_args=None):
            super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise InputError("Trimtab shards the model itself. Launch without FSDP and DeepSpeed, and set `fsdp`.")

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self.args.fsdp:
            super()._move_model_to_device(model, device)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._reshard()
        # With this flag, transformers adds autocast but no wrapper of its own, and calls the next method.
        is_ours = bool(self.args.fsdp) or isinstance(self.parallel, DataParallel)
        with patched(self, **{"is_distributed_loading_by_transformers": True} if is_ours else {}):
            return super()._prepare_for_training(*args, **kwargs)

    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        (self.parallel.broadcast_weights if self.parallel else super()._sync_replicated_trainable_parameters)(
            model
        )

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        if not self.parallel:
            return super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)
        # Left to itself, accelerate would deal the batches out, and repeat rows to fill the last ones.
        batch_size *= self.args.world_size
        with patched(self.accelerator.state, num_processes=1, process_index=0):
            return super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)

    def _clip_grad_norm(self, model: Any) -> Any:
        if getattr(self.args, "clipping", "hard") == "hard":
            return super()._clip_grad_norm(model)
        return clip_smoothly(model, float(fsdp.whole(self._get_grad_norm(model))), self.args)

    def update_weights(self) -> None:
        """An optimizer step inside a training step, which neither the schedule nor the callbacks count."""
        if self.args.max_grad_norm > 0:
            self._clip_grad_norm(self.model)
        self.optimizer.step()
        self.model.zero_grad()

    def checkpoint_now(self) -> None:
        """Logs and keeps the steps so far, when the run cannot go on. Every process must call it."""
        step, folder = self.state.global_step, Path(self.args.output_dir)
        is_wanted = step and self.args.save_strategy != "no"
        if is_wanted and step > processes.from_first(lambda: step_of(newest_complete(folder))):
            self.control.should_log, self.control.should_evaluate, self.control.should_save = True, False, True
            self._maybe_log_save_evaluate(self._tr_loss, None, self.model, None, self.state.epoch, None, None)

    def evaluate_now(self) -> None:
        """As the training loop does, so that a schedule which follows a metric sees it too."""
        self._evaluate(None, None)

    def save_shards(self, folder: Path) -> None:
        """Saves only the sharded model's weights and config. Every process must call it."""
        self._reshard()
        sharded_files.save_model(self.model, folder)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if not self.args.fsdp:
            super()._save(output_dir, state_dict)
            return
        self.save_shards(folder := Path(output_dir or self.args.output_dir))
        if self.args.should_save:
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """transformers saves some models' weights under older names, and would skip those on a resume."""
        names = {"save_original_format": False} if isinstance(self.model, PreTrainedModel) else {}
        with patched(self.model, save_pretrained=partial(self.model.save_pretrained, **names)):
            super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._root is None:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        sharded_files.save_optimizer(self.optimizer, Path(output_dir))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir) / SCHEDULER_NAME)

    def _save_rng_state(self, output_dir: str) -> None:
        """These are the last files before the trainer's state. The first process writes and digests them all."""
        with TemporaryDirectory() as scratch:
            super()._save_rng_state(scratch)
            files = gather_object([(file.name, file.read_bytes()) for file in Path(scratch).iterdir()])
        if self.args.should_save:
            for name, content in files:
                (Path(output_dir) / name).write_bytes(content)
            for part in self._checkpoint_parts:
                part.save(Path(output_dir))
            self._stamp.note_files(Path(output_dir))

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._reshard()
        with self.model.register_load_state_dict_pre_hook(sharded_files.slice_to_shards):
            super()._load_from_checkpoint(*args, **kwargs)

    def load_weights(self, checkpoint: Path) -> None:
        """Only the weights of one of this run's checkpoints. Every process must call it."""
        self._load_from_checkpoint(str(checkpoint))

    def _load_best_model(self) -> None:
        """transformers' own method knows neither our shards nor our check that every weight was found."""
        self.load_weights(Path(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if self._root is None and not any(Path(checkpoint).glob(sharded_files.OPTIMIZER_FILES)):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        sharded_files.load_optimizer(self.optimizer, Path(checkpoint))
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint) / SCHEDULER_NAME, weights_only=True))

    def _issue_warnings_after_load(self, result: Any) -> None:
        lost = set(result.missing_keys) & {name for name, _ in self.model.named_parameters()}
        if result.unexpected_keys and lost:
            raise InputError(
                f"The checkpoint has no weight named {min(lost)}. Resume with the version of transformers "
                "that wrote it."
            )
