"""What users of TRL, Axolotl and LLaMA-Factory would type, and what to write in its place."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from align.objectives.loss_types import LOSS_TYPES
from lmbase.errors import InputError, suggest

_LORA = "For LoRA, write `lora: {r: 16}`"
_QLORA = "For QLoRA, write `lora: {r: 16}` and `quant: {method: nf4}`"
_LOSSES = {
    **{name.replace("_", ""): ("that", f"loss_type: {name}") for name in LOSS_TYPES},
    **dict.fromkeys(("dpo", "sigmoid"), ("DPO's", "divergence: logistic")),
    "cdpo": ("conservative DPO's", "divergence: logistic, label_smoothing: 0.1"),
    "rpo": ("RPO's", "divergence: logistic, sft_weight: 1"),
    "simpo": ("SimPO's", "divergence: logistic, ratio: simpo, beta: 2"),
    "bpo": ("BPO's", "divergence: sba"),
    **dict.fromkeys(("exo", "exopair"), ("EXO's", "loss_type: exo_pair, label_smoothing: 0.001")),
    "rdpo": ("robust DPO's", "loss_type: robust, label_smoothing: 0.1"),
    "slic": ("SLiC's", "loss_type: hinge"),
    "sppo": ("SPPO's", "loss_type: sppo_hard"),
    "nca": ("NCA's", "loss_type: nca_pair"),
    "bco": ("BCO's pairwise", "loss_type: bco_pair"),
    "apo": ("APO's", "loss_type: apo_zero"),
    "mpo": ("MPO's", "loss_type: [sigmoid, bco_pair, sft], loss_weights: [0.8, 0.2, 1]"),
    "wpo": ("WPO's", "divergence: logistic, use_weighting: true"),
}
_KTO_LOSSES = {"kto": "", "ktopair": "", "apozerounpaired": " and `loss: {loss_type: apo_zero_unpaired}`"}
_OTHER_LOSSES = ("orpo", "cpo")
_OTHER_METHODS = ("ppo", "rloo", "reward", "rm", "prm", "gkd")
_TASKS = {
    "sft": "finetune finetuning supervised instruct train training causallm pt cpt pretrain pretraining",
    "online": "rl rlhf rlvr onlinebpo onlinedpo",
    "evaluate": "eval evaluation test benchmark",
    "generate": "generation sample sampling inference infer predict batch",
    "prompts": "metaspo systemprompt",
    "attribution": "airrep influence",
    "sweep": "hpo search grid",
}

# Each key of Trimtab's, with the names that other tools have for it. Their values mean the same.
_KEYS = {
    "model": "base_model model_name_or_path model_name model_id model_path",
    "revision": "model_revision",
    "other_models": "models providers",
    "evaluation.compare": "prompts system_prompts",
    "thresholds": "assert threshold",
    "output": "output_dir",
    "reward": "reward_funcs reward_func reward_function reward_fn rewards",
    "generation.eval_n": "num_generations_eval",
    "data.train": "dataset datasets dataset_name dataset_path path train_dataset train_file data_files",
    "data.eval": "eval_dataset test_dataset test_datasets validation validation_file eval_file dataset datasets",
    "data.eval_fraction": "val_set_size val_size test_size",
    "data.label_threshold": "rating_threshold score_threshold",
    "data.limit": "max_samples max_train_samples",
    "data.max_length": "sequence_len max_seq_length max_seq_len cutoff_len",
    "train.learning_rate": "lr",
    "train.num_train_epochs": "epochs num_epochs",
    "train.per_device_train_batch_size": "batch_size micro_batch_size",
    "train.lr_scheduler_type": "lr_scheduler scheduler",
    "train.optim": "optimizer",
    "train.warmup_steps": "warmup_ratio",
    "train.activation_checkpointing": "gradient_checkpointing",
    "train.compile": "torch_compile",
    "train.eval_strategy": "evaluation_strategy",
    "lora.r": "rank lora_r lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "lora_target_modules lora_target",
    "lora.modules_to_save": "lora_modules_to_save additional_target",
    "lora.use_dora": "peft_use_dora",
    "lora.use_rslora": "peft_use_rslora",
    "loss.beta": "rl_beta dpo_beta kto_beta pref_beta",
    "loss.loss_type": "loss_type pref_loss dpo_loss_type",
    "loss.desirable_weight": "kto_desirable_weight kto_chosen_weight",
    "loss.undesirable_weight": "kto_undesirable_weight kto_rejected_weight",
    "loss.loss_weights": "dpo_loss_weights",
    "loss.use_weighting": "dpo_use_weighting",
    "loss.label_smoothing": "dpo_label_smoothing",
    "loss.sft_weight": "rpo_alpha pref_ftx",
    "samples.max_new_tokens": "max_tokens",
    "samples.draws": "n num_return_sequences num_generations",
    "reference": "ref_model reference_model",
    "data.prompts": "dataset datasets dataset_name path",
    "generation.n": "num_return_sequences num_generations num_samples",
    "generation.max_new_tokens": "max_tokens max_completion_length",
}
# The same for the keys of a model's section, wherever that is.
RENAMED = {
    "api_key": "api_key_env",
    "api_base": "base_url",
    "max_new_tokens": "max_tokens",
    "threshold": "label_threshold",
}
# Settings of a training run that are not one key here.
_ADVICE = {
    f"Remove it. {_LORA}. {_QLORA}.": "adapter use_peft use_lora peft peft_config lora_config finetuning_type",
    f"Remove it. {_QLORA}.": "load_in_4bit quantization_bit quantization_config",
    f"Remove it. {_QLORA}. For training in 8 bits, write `quant: {{method: halo}}`.": "load_in_8bit",
    "Remove it: LoRA adapts every linear layer by default.": "lora_target_linear",
    "Remove it: rows are packed by default, without attending to each other.": "sample_packing padding_free",
    "Remove it: Trimtab chooses the attention kernel.": "flash_attention flash_attn attn_implementation",
    "Remove it: the loss is always on the answers alone.": (
        "train_on_inputs train_on_prompt completion_only_loss assistant_only_loss"
    ),
    "Remove it, and name the field as `data: {columns: {text: FIELD}}`.": "dataset_text_field",
    "Remove it: the reference is the model that the run starts from.": "ref_model reference_model",
    "Remove it: `task` chooses the method.": "rl stage",
    "Remove it: `data.max_length` limits a prompt plus its answer, and the oldest text is removed first.": (
        "max_prompt_length max_completion_length truncation_mode"
    ),
    "Remove it: the reference's log-probabilities are computed once and cached.": (
        "precompute_ref_log_probs precompute_ref_batch_size"
    ),
    "Remove it: dropout is off in `bpo` and `kto`.": "disable_dropout",
    "Remove it: Trimtab chooses how many processes tokenize the rows.": "dataset_num_proc",
    "Remove it: `samples` sets the answers that are generated before and after training.": "generate_during_eval",
}
# The keys that show which tool a config is for. The last one names its method, which is SFT by default.
_CONFIGS = {
    "a LLaMA-Factory": ("finetuning_type", "dataset_dir", "stage"),
    "an Axolotl": ("base_model", "rl"),
}
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "do_sample", "repetition_penalty")


def _plain(name: object) -> str:
    """`DPOTrainer`, `DPO` and `[dpo]` are all `dpo`."""
    return re.sub(r"[^a-z0-9]|(trainer|config)$", "", str(name).lower())


def loss_hint(name: object, opening: str = "write") -> str:
    """Sentences to append, if this names a preference loss of another tool."""
    if (plain := _plain(name)) in _LOSSES:
        return f" For {_LOSSES[plain][0]} loss, {opening} `loss: {{{_LOSSES[plain][1]}}}`."
    if plain in _KTO_LOSSES:
        return f" KTO is a task: write `task: kto`{_KTO_LOSSES[plain]}."
    return f" Trimtab does not have that loss.{loss_hint('dpo', opening)}" if plain in _OTHER_LOSSES else ""


def task_hint(name: object, tasks: Collection[str]) -> str:
    """Sentences to append, if the name shows which task is meant."""
    plain = _plain(name)
    if meant := next((task for task in tasks if plain in (task, *_TASKS.get(task, "").split())), None):
        return f" Write `task: {meant}`."
    if plain in ("lora", "qlora"):
        return f" Write `task: sft`. {_LORA if plain == 'lora' else _QLORA}."
    if plain in ("grpo", "dapo"):
        return " Write `task: online` and `loss: {method: grpo}`."
    if plain in _OTHER_METHODS:
        return (
            " Trimtab does not have that method. It trains on answers (`sft`), on preference pairs and rankings "
            "(`bpo`), on answers that are marked good or bad (`kto`), and on a reward (`online`)."
        )
    if plain in ("chat", "check", "compare", "explain", "export"):
        return f" That is a command: see `trimtab {plain} --help`."
    return loss_hint(name, "write `task: bpo` and") or suggest(str(name), tasks)


def refuse_other_config(config: Mapping[str, Any], name: str, tasks: Collection[str]) -> None:
    for tool, keys in _CONFIGS.items():
        if "task" not in config and config.keys() & keys:
            method = config.get("pref_loss") if config.get("stage") == "dpo" else None
            raise InputError(
                f"{name} looks like {tool} config, and not a Trimtab recipe."
                f"{task_hint(method or config.get(keys[-1]) or 'sft', tasks)} The manual's page "
                "docs/from-axolotl.md maps its keys, and `trimtab init FILE` prints a recipe for your data file."
            )


def keys_for(name: str) -> list[tuple[str, ...]]:
    return [tuple(key.split(".")) for key, names in _KEYS.items() if name in names.split()]


def advice_for(name: str) -> str | None:
    return next((advice for advice, names in _ADVICE.items() if name in names.split()), None)
