"""Loads a stored encoder: a plain Hugging Face one, one that Trimtab trained, or the AirRep paper's checkpoint."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoTokenizer,
    BertConfig,
    BertModel,
    BertPreTrainedModel,
    PreTrainedConfig,
    logging,
)

from attribution.corpus import PlainText
from attribution.encoder.head import Head
from lmbase.errors import InputError
from lmbase.models.hub import ModelSource, locate_model
from lmbase.models.loading import check_whole, loading
from lmbase.runs import ENCODER, Run, is_run

FORMAT_VERSION = 2  # An encoder whose head has no kernel regression is still written as version 1.
HEAD = "head.safetensors"
# The tokens of this text go into the fingerprint, to tell one tokenizer from another.
PROBE = PlainText("Which Tokenizer splits naïve café text, 1234?", "This one.")


def locate(name: str, revision: str | None, trust_remote_code: bool) -> ModelSource:
    if is_run(Path(name)):
        folder = Run(name).path.resolve() / ENCODER
        if not (folder / "config.json").is_file():
            raise InputError(f"The run {name} has no encoder. Name an `attribution` run with `method: airrep`.")
        name = str(folder)
    return locate_model(name, revision, trust_remote_code=trust_remote_code)


def _settings(source: ModelSource) -> dict[str, Any]:
    with loading("config", source):
        settings: dict[str, Any] = PreTrainedConfig.get_config_dict(source.name, **source.download_options)[0]
    if settings.get("airrep", {}).get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{source.name} was written by a newer Trimtab. Upgrade to open it.")
    return settings


def is_trained(source: ModelSource) -> bool:
    settings = _settings(source)
    return "airrep" in settings or settings.get("model_type") == "airrep"


def load_config(source: ModelSource) -> Any:
    settings = _settings(source)
    with loading("config", source):
        if settings.get("model_type") == "airrep":
            foreign = ("model_type", "auto_map", "architectures")
            return BertConfig(**{key: value for key, value in settings.items() if key not in foreign})
        return AutoConfig.from_pretrained(source.name, **source.options)


def load(source: ModelSource, layers: int | None) -> tuple[Any, Any, Head | None]:
    """Returns the base model with only its first `layers`, the tokenizer, and the head if there is one."""
    config, is_paper = load_config(source), _settings(source).get("model_type") == "airrep"
    if layers is not None:
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    with loading("tokenizer", source):
        tokenizer = AutoTokenizer.from_pretrained(source.name, config=config, **source.options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary; save the tokenizer beside the encoder")
    with loading("weights", source), torch.random.fork_rng([]), ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()  # transformers would list the layers that are left out on purpose.
        # A masked language model gets a new pooler. It is unused, but is saved and fingerprinted, so it is seeded.
        torch.default_generator.manual_seed(0)
        model, report = (_PaperCheckpoint if is_paper else AutoModel).from_pretrained(
            source.name,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,
            **source.options,
        )
    check_whole(source, [key for key in report["missing_keys"] if not key.startswith(("pooler.", "decoder."))])
    if is_paper:
        return model.bert, tokenizer, Head(model.projector, None, split=False, sharpness=1.0)
    return model, tokenizer, _head(source, config.airrep) if hasattr(config, "airrep") else None


def _head(source: ModelSource, settings: dict[str, Any]) -> Head:
    with loading("head", source):
        name, revision = source.name, source.revision
        file = hf_hub_download(name, HEAD, **source.download_options) if revision else Path(name) / HEAD
        return Head.restore(load_file(file), settings)


class _PaperCheckpoint(BertPreTrainedModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.bert = BertModel(config, add_pooling_layer=False)
        self.projector = nn.Linear(config.hidden_size, config.hidden_size)
        self.post_init()
