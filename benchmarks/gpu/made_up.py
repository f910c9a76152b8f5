"""Models with random weights in the shapes of real ones, and rows of a given length for them."""

import json

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_KEYS = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"),
)
SHAPES = {
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, True),
    "Qwen/Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, 128, 151936, False),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ("llama", 2048, 8192, 24, 32, 32, 64, 49152, True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("llama", 960, 2560, 32, 15, 5, 64, 49152, True),
    "8B block": ("llama", 4096, 14336, 1, 32, 8, 128, 256, True),  # Its head is tiny, and takes no time.
    "1B model": ("llama", 2048, 8192, 16, 32, 8, 64, 128256, True),
    "135M model": ("llama", 576, 1536, 30, 9, 3, 64, 49152, True),
    "small": ("llama", 256, 768, 6, 4, 2, 64, 4096, True),
    "tiny": ("llama", 64, 128, 1, 2, 1, 32, 256, True),
}
_SPECIAL = ["<end>", "<start>", "user", "assistant"]
_TEMPLATE = (
    "{% for m in messages %}<start> {{ m.role }} {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)


def config_of(shape, **changes):
    settings = dict(zip(_KEYS, SHAPES[shape], strict=True)) | {"max_position_embeddings": 32768} | changes
    return AutoConfig.for_model(**settings, bos_token_id=None, eos_token_id=0)


def model_of(shape, **changes):
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForCausalLM.from_config(config_of(shape, **changes), dtype=torch.bfloat16).train()


def tokenizer_of(vocabulary):
    """Its tokens are the words w4, w5 and so on."""
    words = [*_SPECIAL, *(f"w{index}" for index in range(len(_SPECIAL), vocabulary))]
    plain = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<end>"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<end>", "extra_special_tokens": ["<start>"]}
    return PreTrainedTokenizerFast(tokenizer_object=plain, chat_template=_TEMPLATE, **special)


def save_model(shape, folder, **changes):
    model_of(shape, **changes).save_pretrained(folder)
    tokenizer_of(256).save_pretrained(folder)
    return str(folder)


def save_pairs(file, count, length):
    """With either answer, a row has just under `length` tokens, of which half are the prompt's."""
    random = np.random.default_rng(0)

    def text():
        return " ".join(f"w{token}" for token in random.integers(len(_SPECIAL), 256, length // 2 - 4))

    rows = ({"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(count))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(file)
