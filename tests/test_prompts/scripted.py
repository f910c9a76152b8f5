"""Scripted models whose prompts have a known worth, and tasks for them.

A prompt's worth is the number in its `[worth x]`. The base model is right with a chance that rises with the worth
of both prompts and falls with the row's difficulty; the same chat always gets the same reply.
"""

import random
import re
from statistics import NormalDist

from tests.server import completion
from trimtab import Task

LABELS = ("red", "blue")
_WORTH = re.compile(r"\[worth (-?[\d.]+)\]")
ROW = re.compile(r"Row (\d+) of (\w+)")
# Whether a row is answered rightly is half its own difficulty, and half luck that changes with the prompts.
_SPREAD = 0.5**0.5


def rows(name, start, stop):
    return [{"input": f"Row {index} of {name}", "target": LABELS[index % 2]} for index in range(start, stop)]


def task(name, train=50, test=20, **settings):
    settings = {"prompt": "{input} Which colour?"} | settings
    return Task(name, train=rows(name, 0, train), test=rows(name, 1000, 1000 + test), **settings)


def tasks(count=4, **settings):
    return [task(f"task{number}", **settings) for number in range(count)]


def worth(text):
    return sum(map(float, _WORTH.findall(text)))


def true_score(system, user=""):
    return NormalDist().cdf(worth(system) + worth(user))


class Base:
    def __init__(self, seed=0):
        self.seed, self.chats = seed, []

    def __call__(self, chats):
        self.chats += chats
        return [self.answer("\n".join(message["content"] for message in chat)) for chat in chats]

    def answer(self, text):
        row = ROW.search(text)
        difficulty, luck = (random.Random(f"{self.seed} {key}").gauss(0, _SPREAD) for key in (row[0], text))
        is_right = worth(text) > difficulty + luck
        return LABELS[(int(row[1]) + (not is_right)) % 2]


class Optimizer:
    """Each prompt that it writes is its parent's worth, plus a draw. `rewrite` can replace that."""

    def __init__(self, seed=0, spread=0.15, drift=0.0, rewrite=None):
        self.random, self.spread, self.drift, self.rewrite = random.Random(seed), spread, drift, rewrite
        self.requests = []

    def __call__(self, chats):
        return [self.answer(chat[-1]["content"]) for chat in chats]

    def answer(self, request):
        self.requests.append(request)
        if not (tag := re.search(r"between <(\w+)> and", request)):
            return f"Analysis {len(self.requests)}."
        new = worth(request) + self.random.gauss(self.drift, self.spread)
        prompt = f"{'{input} ' if 'Include {input}' in request else ''}No. {len(self.requests)} [worth {new:.4f}]"
        return self.rewrite(prompt, request) if self.rewrite else f"<{tag[1]}>{prompt}</{tag[1]}>"


def served_search(server, task):
    """The recipe of one round on a server, whose one new system prompt is far better."""

    def answer(body):
        text = "\n".join(message["content"] for message in body["messages"])
        return completion((Base() if body["model"] == "base" else Optimizer(text, drift=2)).answer(text))

    server.answer = answer
    return {
        "task": "prompts",
        "model": {"name": "base", "base_url": server.url},
        "optimizer_model": {"name": "writer", "base_url": server.url},
        "tasks": {"source": [task]},
        "search": {"rounds": 1, "user_candidates": 0, "system_candidates": 1},
        "output": "p",
    }
