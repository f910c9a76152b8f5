"""Tiny random models, a tokenizer for them, and the plain twins that the fast paths are held to."""

import json

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, processors

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
WITH_TOOLS = (
    "{% if tools %}<|start|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCABULARY = 400
WORDS = ["tea", "rain", "boats", "maps", "cats", "music", "bread", "stars", "rope", "wind", "salt", "fish"]
PAIRS = [
    {
        "prompt": f"Tell me about {word}{' and more' * (index % 3)}.",
        "chosen": f" Gladly, I can help with {word}{' today' * (index % 4)}.",
        "rejected": f" No{', never' * (index % 2)}. I cannot.",
    }
    for index, word in enumerate(WORDS)
]
# Good answers start alike, so they become likelier after any prompt, and KTO's baseline is not 0.
THUMBS = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if index % 4 else "rejected"], "label": index % 4 > 0}
    for index, pair in enumerate(PAIRS)
]
RATED = [
    {
        "prompt": pair["prompt"],
        "candidates": [" Maybe later.", pair["chosen"], pair["rejected"], " Ask the cats."],
        "scores": [4, 9, 1, 4 + index % 2],
    }
    for index, pair in enumerate(PAIRS)
]
# Three kinds of answer, each of which a fine-tune learns from the rows that have it.
ANSWERS = {"glad": "Gladly, I can help.", "curt": "No, never.", "food": "bread salt fish tea"}
LESSONS = [
    {"prompt": f"Tell me about {word}{' and more' * index}.", "completion": answer, "Kind": kind}
    for word in WORDS
    for index, (kind, answer) in enumerate(ANSWERS.items())
]
_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_WINDOW = {"sliding_window": 6, "head_dim": 8}
MODELS = {
    "llama": _SHAPE,
    "qwen2": _SHAPE | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": _SHAPE | {"head_dim": 8},
    "mistral": _SHAPE | _WINDOW,
    "gemma2": _SHAPE | _WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "gpt_neox": _SHAPE,
    "granite": _SHAPE | {"logits_scaling": 3.0},
    "cohere": _SHAPE | {"logit_scale": 0.3},
    "mixtral": _SHAPE | {"num_local_experts": 4},
    "lfm2": _SHAPE | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}


def make_tokenizer(template=CHATML):
    """Like Llama's, it adds a BOS of its own, and like Qwen's base, its EOS does not end a turn."""
    bpe = ByteLevelBPETokenizer()
    text = [" ".join(pair.values()) for pair in PAIRS] + ["user assistant system"] * 2
    bpe.train_from_iterator(
        text, VOCABULARY, show_progress=False, special_tokens=["<s>", "</s>", "<|start|>", "<|end|>"]
    )
    bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def make_model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    # Weights this large make every token depend visibly on its context.
    config = transformers.AutoConfig.for_model(
        kind, **tokens | {"initializer_range": 0.2} | MODELS[kind] | changes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def plain_logps(model, sequence):
    """One sequence, one forward pass of the model's own, full logits."""
    ids = torch.tensor(sequence.ids, dtype=torch.long, device=model.device)
    logps = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return logps.gather(-1, ids[1:, None])[:, 0][torch.tensor(sequence.loss_mask[1:])]


def gradient(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
    model.zero_grad()
    return flat


def distance(ours, theirs):
    assert theirs.norm() > 0
    return ((ours - theirs).norm() / theirs.norm()).item()


class GradientSpy(transformers.TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients.append(torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None]))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def make_encoder(kind="bert", **changes):
    torch.manual_seed(1)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = shape | {"vocab_size": VOCABULARY, "pad_token_id": 1, "max_position_embeddings": 128} | changes
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()


def attribution_recipe(model, encoder, folder):
    return {
        "task": "attribution",
        "model": str(model),
        "encoder": str(encoder),
        "data": {"train": str(write_jsonl(folder / "corpus.jsonl", LESSONS))},
        "labels": {"subsets": 8, "subset_size": 6, "queries": 9},
        "fit": {"max_steps": 10},
        "train": {"learning_rate": 3e-3},
        "output": str(folder / "why"),
    }
