"""The arguments of `DPOTrainer`'s constructor that `BPOTrainer` cannot take, each with its reason."""

from typing import Any

from datasets import Dataset, IterableDataset

from align.arguments import BPOConfig
from lmbase.errors import InputError


class NotADataset(InputError, TypeError):
    """TRL raises a `TypeError` for this mistake."""


def check_dataset(dataset: Any, name: str) -> None:
    if not isinstance(dataset, Dataset | IterableDataset):
        is_splits = isinstance(dataset, dict | str)
        advice = "Pass one split of what `load_dataset` gives" if is_splits else "Use `Dataset.from_list`"
        raise NotADataset(
            f"`{name}` must be a `Dataset` or `IterableDataset`, but is a {type(dataset).__name__}. {advice}."
        )


def check_arguments(
    args: BPOConfig, model: Any, ref_model: Any, data_collator: Any, train_dataset: Any, compute_metrics: Any
) -> None:
    is_stream = isinstance(train_dataset, IterableDataset)
    for is_wrong, problem in (
        (train_dataset is None, "`train_dataset` is required."),
        (
            data_collator is not None,
            "`data_collator` is not supported: it makes padded tensors, and Trimtab packs the rows into a prefix "
            "tree. Omit it, and set `max_length` in `args`.",
        ),
        (
            compute_metrics is not None and args.fsdp,
            "`compute_metrics` needs the whole model's logits, and `fsdp` shards the model. Remove one.",
        ),
        (ref_model is model, "`ref_model` is the model itself. Omit it to use the starting weights."),
        (ref_model is not None and args.ratio == "simpo", "SimPO has no reference. Omit `ref_model`."),
        (
            is_stream and args.max_steps <= 0,
            "`train_dataset` is a stream, which has no length and may never end. Set `max_steps`.",
        ),
        (
            is_stream and args.stability_groups,
            "`stability_groups` needs shuffled rows, and a stream is read in its order. Pass a `Dataset`.",
        ),
    ):
        if is_wrong:
            raise InputError(problem)
    if isinstance(train_dataset, dict | str):
        check_dataset(train_dataset, "train_dataset")
