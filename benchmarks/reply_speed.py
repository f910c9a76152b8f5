"""Trimtab's local replies beside plain batched `generate`: rows a second, and whether the answers agree.

    python -m benchmarks.reply_speed ROWS.jsonl [ROWS.jsonl ...]

Rows have an `input` to be called positive or negative. The peer's rows are sorted by length.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import alternating
from lmbase.chat.config import ChatModelConfig
from lmbase.chat.opening import open_model
from lmbase.chat.requests import Request, Sampling
from lmbase.tasks.metrics import Label

SYSTEM = (  # 60 tokens of SmolLM2's
    "You are an assistant who sorts short texts by the opinion that they express. Read the whole text "
    "before you decide, weigh praise against complaint, and pay attention to irony and to negation. Then give "
    "your answer in the form that the user asks for, as briefly as you can. Add nothing."
)
QUESTION = "\n\nIs this review positive or negative?"


def plain(model, tokenizer, chats, size, max_tokens):
    order = sorted(range(len(chats)), key=lambda index: len(tokenizer.encode(chats[index][-1]["content"])))
    texts = {}
    for batch in (order[start : start + size] for start in range(0, len(order), size)):
        inputs = tokenizer.apply_chat_template(
            [chats[index] for index in batch], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        written = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        replies = tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        texts.update(zip(batch, replies, strict=True))
    return [texts[index] for index in range(len(chats))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--rows", type=int, default=64, help="of each file")
    parser.add_argument("--max-tokens", type=int, default=12)
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()

    lines = [
        line for file in options.data for line in file.read_text(encoding="utf-8").splitlines()[: options.rows]
    ]
    chats = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": json.loads(line)["input"] + QUESTION}]
        for line in lines
    ]
    metric, sampling = Label(["positive", "negative"]), Sampling(options.max_tokens, 0.0)
    ours = open_model(ChatModelConfig(name=options.model))

    def reply(chats, **way):
        replies = dict(ours.reply([Request(chat, **way) for chat in chats], sampling))
        return [replies[index].text for index in range(len(chats))]

    reply(chats[:2])
    place = ours.describe()
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, place["precision"]))
    plain(model.to(place["device"]), tokenizer, chats[:2], 2, options.max_tokens)
    print(f"{len(chats)} rows, and a system prompt of {len(tokenizer.encode(SYSTEM))} tokens")

    peers = {
        f"generate, batches of {size}": partial(plain, model, tokenizer, chats, size, options.max_tokens)
        for size in options.batches
    }
    ways = {"whole replies": {}, "early stop": {"stop": metric.stop}}
    ways["likelihood"] = {"choices": tuple(metric.labels)}
    contenders = peers | {f"Trimtab, {name}": partial(reply, chats, **way) for name, way in ways.items()}
    texts, times = {}, {name: [] for name in contenders}
    for name, work in [*contenders.items()] * alternating.REPEATS:
        started = time.perf_counter()
        texts[name] = work()
        times[name].append(time.perf_counter() - started)
    peer = min(peers, key=lambda name: median(times[name]))
    for name, own in times.items():
        pairs = list(zip(texts[name], texts[peer], strict=True))
        answers = sum(metric.read(a) == metric.read(b) for a, b in pairs)
        print(
            f"{name:<24} {len(chats) / median(own):5.1f} rows/s, {alternating.ratio(times[peer], own)}; "
            f"the same text in {sum(a == b for a, b in pairs)}, the same answer in {answers}"
        )


if __name__ == "__main__":
    main()
