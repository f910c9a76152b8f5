"""The true reward and the entropy that each way of learning from feedback reaches at equal KL from the reference.

    python -m benchmarks.reward_against_kl REVIEWS.jsonl [MORE.jsonl ...] --output runs/reward-against-kl

A small model continues the openings of reviews, such as "The food was". The true reward is a sentiment
classifier's probability of "positive". The feedback sees that reward plus Gumbel noise, so every two candidates
are ranked by the Bradley-Terry model. For one seed, all methods get the same candidates and the same noise.
With `--online`, each step samples from the policy instead, and sees the true reward. An online method with a KL
term settles at a KL that depends on its beta, so its curve joins the points at which several betas settle.
Finished curves are kept in `--output`.
"""

import argparse
import json
import random
import re
import tempfile
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from scipy.interpolate import PchipInterpolator
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from transformers.pytorch_utils import Conv1D

from align.objectives.groups import Group, answer_to
from align.objectives.table import OBJECTIVES
from align.online.trainer import OnlineTrainer
from align.training.setup import TrainingSetup
from lmbase.data.messages import Text
from lmbase.data.records import Record
from lmbase.data.rows import LABELLED, PREFERENCES, Answer, Row, Tokens
from lmbase.generation import Sampler
from lmbase.models.hub import locate_model
from lmbase.rewards.reward import Reward
from lmbase.rewards.rollouts import Rollout
from lmbase.scoring.divergence import predictions
from lmbase.scoring.sampling import GenerationRequest
from lmbase.scoring.scorer import Scorer
from quant import floats

MODEL, CLASSIFIER = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPENING = re.compile(r"(?:[A-Za-z']+ ){1,4}?(?:was|is|were|are)\b")  # such as "The food was"
ANSWER_TOKENS, CANDIDATES, PROMPTS_PER_STEP, TEST_PROMPTS = 4, 4, 8, 128
NOISE = 0.3  # A reward of 1 loses to one of 0 in 3% of comparisons, and 0.6 loses to 0.4 in 34%.
LEARNING_RATE, MAX_STEPS, STEPS_APART = 3e-4, 60, 12
COMPARED_KLS = (0.5, 1, 2)  # Training stops when it has passed the last.
OFFLINE = {
    "SBA, lam -0.5": ("bpo", {}),
    "All pairs, hard labels": ("bpo", {"pairs": "all", "score_temperature": 0.0}),
    "All pairs, soft labels": ("bpo", {"pairs": "all"}),
    "DPO": ("bpo", {"divergence": "logistic"}),
    "SBA, lam 0": ("bpo", {"lam": 0.0}),
    "SBA, lam 1": ("bpo", {"lam": 1.0}),
    "KTO": ("kto", {}),
}
ONLINE = {  # In each table, the first method is the baseline.
    "GRPO with a KL term": ("online", {"method": "grpo"}),
    "Online BPO": ("online", {"method": "bpo"}),
    "GRPO without one": ("online", {"method": "grpo", "beta": 0.0}),
}
# Without noise the KL grows faster, so the learning rate is lower.
ONLINE_RATE, ONLINE_BETAS, ONLINE_STEPS_APART, SETTLED_STEPS = 1.5e-4, (0.4, 0.2, 0.07), 5, (55, 65, 75)


def set_up(task, loss, seed, scratch):
    batch = PROMPTS_PER_STEP * (CANDIDATES if task == "kto" else 1)
    train = {"learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "save_strategy": "no"}
    recipe = {"task": task, "model": MODEL, "loss": loss, "seed": seed, "output": scratch, "lora": {"r": 16}}
    recipe |= {"data": {"train": "unused"}, "train": train | {"per_device_train_batch_size": batch}}
    if task == "online":
        recipe |= {"reward": "exact", "generation": {"n": CANDIDATES, "max_new_tokens": ANSWER_TOKENS}}
        recipe["train"] |= {"learning_rate": ONLINE_RATE, "max_steps": SETTLED_STEPS[-1]}
    return TrainingSetup(OBJECTIVES[task].recipe_class.model_validate(recipe), locate_model(MODEL))


def use_faster_products():
    """The scorer multiplies `nn.Linear` through oneDNN where that is faster. Here GPT-2's `Conv1D` does so too."""

    def forward(layer, x):
        return (floats.linear(x.flatten(0, -2), layer.weight.T) + layer.bias).view(*x.shape[:-1], -1)

    Conv1D.forward, floats.SWITCH.product = forward, floats.linear


@cache
def classifier():
    floats.serve(model := AutoModelForSequenceClassification.from_pretrained(CLASSIFIER))
    return AutoTokenizer.from_pretrained(CLASSIFIER), model


@torch.no_grad()
def rewards_of(texts):
    tokenizer, model = classifier()
    batches = (
        tokenizer(texts[at : at + 64], padding=True, return_tensors="pt") for at in range(0, len(texts), 64)
    )
    return torch.cat(
        [model(**batch).logits.softmax(-1)[:, model.config.label2id["POSITIVE"]] for batch in batches]
    )


def sample(sampler, prompts, seed):
    """One continuation of each prompt from the whole distribution, and its true reward."""
    seeds, tokenizer = np.random.default_rng(seed).integers(2**60, size=len(prompts)), sampler.template.tokenizer
    requests = [
        GenerationRequest(ids, int(own), uses_config=False) for ids, own in zip(prompts, seeds, strict=True)
    ]
    found, sequences = dict(sampler.as_completed(requests, ANSWER_TOKENS, 1.0)), []
    for at, prompt in enumerate(prompts):
        ids = np.array([*prompt, *found[at].ids, *found[at].stop], np.int32)
        sequences.append(Tokens(ids, np.arange(len(ids)) >= len(prompt)))
    return sequences, rewards_of([tokenizer.decode(s.ids, skip_special_tokens=True) for s in sequences]).numpy()


def feedback(kind, sequences, scores):
    """The rows that a file of this kind of feedback would give. `scores` is [prompts, candidates]."""
    if kind == LABELLED:
        labels = (scores > np.median(scores)).ravel().tolist()
        return [Row(0, (Answer((s,), label),)) for s, label in zip(sequences, labels, strict=True)]
    remaining, rows = iter(sequences), []
    for own in scores.tolist():
        ordered = sorted(zip(own, islice(remaining, CANDIDATES), strict=True), key=lambda pair: -pair[0])
        answers = tuple(Answer((sequence,), None, score, rank) for rank, (score, sequence) in enumerate(ordered))
        rows.append(Row(0, (answers[0], answers[-1]) if kind == PREFERENCES else answers))
    return rows


class Experiment:
    """What the methods share for one seed."""

    def __init__(self, openings, seed, scratch):
        self.seed, self.scratch, setup = seed, scratch, set_up("bpo", {}, seed, scratch)
        count = MAX_STEPS * PROMPTS_PER_STEP
        shuffled = (generator := random.Random(seed)).sample(openings, len(openings))
        chosen = shuffled[:TEST_PROMPTS] + generator.choices(shuffled[TEST_PROMPTS:], k=count)
        prompts = [np.array(setup.template.tokenizer.encode(text), np.int32) for text in chosen]
        self.template, self.test_prompts = setup.template, prompts[:TEST_PROMPTS]
        self.reference = Scorer(setup.load([Row.of(0, [Tokens(prompts[0], prompts[0] > 0)])]))
        self.train_prompts, self.start = prompts[TEST_PROMPTS:], self.measure(self.reference)

    @cached_property
    def rated_candidates(self):
        repeated = [prompt for prompt in self.train_prompts for _ in range(CANDIDATES)]
        candidates, rewards = sample(Sampler(self.reference, self.template), repeated, [self.seed, 0])
        noise = np.random.default_rng([self.seed, 1]).gumbel(0, NOISE, len(rewards))
        return candidates, (rewards + noise).reshape(-1, CANDIDATES)

    def offline_trainer(self, setup):
        rows = feedback(setup.objective.data_kind, *self.rated_candidates)
        setup.fit_to(rows)
        return setup.trainer(setup.load(rows), rows)

    def online_trainer(self, setup):
        decode = partial(self.template.tokenizer.decode, skip_special_tokens=True)

        def positive(completions, completion_ids, opening):
            return rewards_of([decode(a + b) for a, b in zip(opening, completion_ids, strict=True)]).tolist()

        def group(ids):
            rollout = Rollout(Record(0, {"opening": ids.tolist()}), Text(decode(ids), ("?",)), None, "")
            return Group(0, (answer_to(ids, [0]),), rollout=rollout, targets=np.zeros(1))

        own = {"reward": Reward(positive), "sampling": setup.recipe.generation, "template": self.template}
        rows = list(map(group, self.train_prompts))
        return setup.trainer(setup.load(rows), rows, None, partial(OnlineTrainer, cache=None, **own))

    def measure(self, scorer):
        """KL per answer and entropy per token are exact at each position of the samples."""
        prompts = [prompt for prompt in self.test_prompts for _ in range(CANDIDATES)]
        sequences, rewards = sample(Sampler(scorer, self.template), prompts, [self.seed, 2])
        rows, kls, entropies = [Row.of(0, [sequence]) for sequence in sequences[::CANDIDATES]], [], []
        with torch.no_grad():
            states = (torch.cat([own.states for [own] in predictions(s, rows)]) for s in (scorer, self.reference))
            for pair in zip(*(own.split(128) for own in states), strict=True):
                ours, theirs = (self.reference.model.get_output_embeddings()(own).log_softmax(-1) for own in pair)
                kls.append((ours.exp() * (ours - theirs)).sum(-1))
                entropies.append(-(ours.exp() * ours).sum(-1))
        kl, entropy = torch.cat(kls).sum().item() / len(rows), torch.cat(entropies).mean().item()
        return {"kl": max(kl, 0), "reward": rewards.mean().item(), "entropy": entropy}

    def curve(self, task, loss):
        if "beta" in loss:
            apart = ONLINE_STEPS_APART if task == "online" else STEPS_APART
            return [self.start, *self.train(task, loss, lambda step: step % apart == 0, COMPARED_KLS[-1])]
        runs = (self.train(task, loss | {"beta": beta}, SETTLED_STEPS.__contains__) for beta in ONLINE_BETAS)
        return [self.start, *({name: np.mean([own[name] for own in run]) for name in self.start} for run in runs)]

    def train(self, task, loss, is_measured, last_kl=np.inf):
        setup, points, experiment = set_up(task, loss, self.seed, self.scratch), [], self
        trainer = (self.online_trainer if task == "online" else self.offline_trainer)(setup)

        class Measuring(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if is_measured(state.global_step):
                    points.append(experiment.measure(trainer.scorer))
                    control.should_training_stop |= points[-1]["kl"] >= last_kl

        trainer.add_callback(Measuring())
        trainer.train()
        return points


def at_kl(points, name, kl):
    """By a monotone cubic in the square root of the KL, in which reward is nearly linear. NaN beyond the curve."""
    roots, values = zip(*sorted((point["kl"] ** 0.5, point[name]) for point in points), strict=True)
    return PchipInterpolator(roots, values, extrapolate=False)(kl**0.5)


def with_interval(values):
    reach = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{np.mean(values):+.3f} ± {reach:.3f}"


def show(curves):
    """Means over the seeds, and the paired difference from the baseline with its 95% interval."""
    baseline = next(iter(curves))
    for name in ("reward", "entropy"):
        found = {
            method: np.array([[at_kl(points, name, kl) for kl in COMPARED_KLS] for points in own])
            for method, own in curves.items()
        }
        start = np.mean([points[0][name] for points in curves[baseline]])
        print(
            f"\n{name} (at first {start:.3f}) at KL {COMPARED_KLS}, then minus {baseline} at each, and on average"
        )
        for method, values in found.items():
            gaps = values - found[baseline]
            cells = [*(f"{mean:.3f}" for mean in values.mean(0)), *map(with_interval, [*gaps.T, gaps.mean(1)])]
            print(f"{method:<24}", *cells, sep=" | ")


def plot(curves, path):
    from matplotlib.figure import Figure

    grid = np.linspace(1e-4, COMPARED_KLS[-1], 200)
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, name, label in zip(
        figure.subplots(1, 2), ("reward", "entropy"), ("True reward", "Entropy per token"), strict=True
    ):
        for number, (method, own) in enumerate(curves.items()):
            means = [np.mean([at_kl(points, name, kl) for points in own]) for kl in grid]
            axes.plot(grid, means, color=f"C{number}", label=method)
            measured = [(point["kl"], point[name]) for points in own for point in points]
            axes.scatter(*zip(*measured, strict=True), 10, f"C{number}", alpha=0.4, linewidths=0)
        axes.set(xlabel="KL from the reference, per answer", ylabel=label, xlim=(0, 1.5 * grid[-1]))
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reviews", type=Path, nargs="+", help="JSONL with a review in `input`")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--beta", type=float, default=0.1, help="of the offline methods")
    parser.add_argument("--online", action="store_true")
    parser.add_argument("--only", nargs="+", choices=OFFLINE | ONLINE)
    parser.add_argument("--output", type=Path, default=Path("runs/reward-against-kl"))
    options = parser.parse_args()

    lines = (line for path in options.reviews for line in path.read_text(encoding="utf-8").splitlines())
    openings = sorted({found[0] for line in lines if (found := OPENING.match(json.loads(line)["input"]))})
    use_faster_products()
    options.output.mkdir(parents=True, exist_ok=True)
    methods, shared = (ONLINE, {}) if options.online else (OFFLINE, {"beta": options.beta})
    curves = {method: [] for method in [next(iter(methods)), *(options.only or methods)]}
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            experiment = None
            for method, own in curves.items():
                name = method + f", beta {options.beta}" * (not options.online)
                if not (path := options.output / f"{name}, seed {seed}.json").exists():
                    experiment = experiment or Experiment(openings, seed, scratch)
                    task, loss = methods[method]
                    path.write_text(json.dumps(experiment.curve(task, shared | loss)))
                own.append(json.loads(path.read_text()))
                print(
                    method,
                    seed,
                    *("KL {kl:.2f}: {reward:.3f}".format(**point) for point in own[-1]),
                    sep=", ",
                    flush=True,
                )
    show(curves)
    plot(curves, options.output / f"{'online-' * options.online}reward-against-kl.png")


if __name__ == "__main__":
    main()
