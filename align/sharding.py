"""`fsdp=True`: training in several processes, each of which holds a share of the weights.

The trainer shards the model itself, because accelerate would not on a CPU, and so the path that is tested is
the path that a GPU takes. Checkpoints hold whole tensors, and resume with any number of processes.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.distributed.tensor import distribute_tensor
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from lmbase.errors import InputError
from lmbase.scoring.attention import configured
from quant import fsdp
from quant.linear import halo_layers

# Those that treat each entry of a weight alone, in torch's own operations.
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adagrad", "rmsprop", "sgd")
# What transformers writes into an empty `fsdp_config`.
_DEFAULT_CONFIG = {"min_num_params": 0, "xla": False, "xla_fsdp_v2": False, "xla_fsdp_grad_ckpt": False}


def check_sharding(args: Any, has_own_optimizer: bool, is_quantized: bool) -> None:
    for is_wrong, problem in (
        (args.fsdp_config != _DEFAULT_CONFIG, "takes no settings. Use `fsdp=True`"),
        (
            has_own_optimizer or args.optim not in _OPTIMIZERS,
            f"makes its own optimizer. Set `optim` to one of {', '.join(_OPTIMIZERS)}",
        ),
        (args.fp16, "does not work with `fp16`. Use `bf16`"),
        (args.load_best_model_at_end, "cannot `load_best_model_at_end`. Load that checkpoint afterwards"),
        (is_quantized, "cannot shard a quantized model. Use HALO"),
    ):
        if is_wrong:
            raise InputError(f"`fsdp` {problem}.")


class ShardingTrainer(Trainer):
    _is_sharded = False

    def _sharding_root(self) -> nn.Module:
        """The module that every pass enters through."""
        model: nn.Module = self.model
        return model

    def create_accelerator_and_postprocess(self) -> None:
        with configured(self.args, fsdp_plugin_args=None):
            super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise InputError("Trimtab shards the model itself. Launch without FSDP and DeepSpeed, and set `fsdp`.")

    def _check_sharding(self) -> None:
        if self.args.world_size == 1:
            raise InputError("`fsdp` needs several processes. Launch with `torchrun --nproc-per-node 2`.")
        has_own_optimizer = bool(self.optimizer or self.optimizer_cls_and_kwargs)
        check_sharding(self.args, has_own_optimizer, bool(getattr(self.model, "hf_quantizer", None)))

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._is_sharded:
            raise InputError("This trainer's model is already sharded. Make a new trainer to resume.")
        super()._load_from_checkpoint(*args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if not self.args.fsdp:
            return super()._prepare_for_training(*args, **kwargs)
        if not self._is_sharded:
            self._check_sharding()
            fsdp.shard(self._sharding_root())
            self._is_sharded = True
        # transformers then adds autocast, but no wrapper of its own.
        with configured(self, is_distributed_loading_by_transformers=True):
            return super()._prepare_for_training(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if self._is_sharded:
            self._sharding_root().reshard()  # type: ignore[operator]  # An evaluation leaves the root gathered.
            unsaved = {f"{name}.codes" for name in halo_layers(self.model)}
            weights = self.model.state_dict(keep_vars=True)
            state_dict = fsdp.gathered({name: value for name, value in weights.items() if name not in unsaved})
        super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._is_sharded:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        state = fsdp.gathered(self.optimizer.state_dict())
        if self.args.should_save:
            torch.save(state, Path(output_dir) / OPTIMIZER_NAME)
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir) / SCHEDULER_NAME)

    def _save_rng_state(self, output_dir: str) -> None:
        """Through the first process, which then marks the checkpoint as whole."""
        with TemporaryDirectory() as scratch:
            super()._save_rng_state(scratch)
            files = gather_object([(file.name, file.read_bytes()) for file in Path(scratch).iterdir()])
        for name, content in files if self.args.should_save else ():
            (Path(output_dir) / name).write_bytes(content)

    def trained_weights(self) -> dict[str, Tensor]:
        """Of a sharded model, whole, for the first process. Every process must call it."""
        self._sharding_root().reshard()  # type: ignore[operator]
        weights: dict[str, Tensor] = fsdp.gathered(
            {n: w for n, w in self.model.named_parameters() if w.requires_grad}
        )
        return weights

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if not self._is_sharded:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        saved = torch.load(Path(checkpoint) / OPTIMIZER_NAME, map_location="cpu", weights_only=True, mmap=True)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for index, state in saved["state"].items():
            mesh, placements = weights[index].device_mesh, weights[index].placements
            for name, value in state.items():
                if torch.is_tensor(value) and value.shape == weights[index].shape:
                    state[name] = distribute_tensor(value.clone(), mesh, placements, src_data_rank=None)
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint) / SCHEDULER_NAME, weights_only=True))
