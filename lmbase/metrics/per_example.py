"""Per-example results, as training runs and evaluations write them to `rows.jsonl`.

Each function gives one row's terms in some metrics: a numerator and a denominator for each. `intervals` sums them.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, permutations
from statistics import fmean
from typing import TYPE_CHECKING, Any

from lmbase.data.messages import Example, as_words, identity, prompt_key_of
from lmbase.data.records import Placed, place_of
from lmbase.data.rows import LABELLED, PREFERENCES, RANKINGS, DataKind, Row, roles_of
from lmbase.metrics.intervals import won

if TYPE_CHECKING:
    from torch import Tensor

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def new_result(place: Placed, example: Example, kind: DataKind, *, has_answer: bool = True) -> dict[str, Any]:
    """A result that identifies its row, and has no terms yet. A bad answer is never the `expected` one."""
    prompt, answers = as_words(example)
    names = ["expected", *roles_of(len(answers))[1:]]
    ratings: dict[str, Any] = {"ranks": list(example.ranks)} if kind == RANKINGS else {}
    if kind == LABELLED:
        names = ["expected" if is_good else "rejected" for is_good in example.labels]
        ratings = {"labels": list(example.labels)}
    texts = dict(zip(names, answers, strict=False)) if has_answer else {}
    texts |= {"expected": answers[0]} if "expected" in texts else {}  # the best of several good ones
    keys = {"id": identity(example), "topic": prompt_key_of(example)}
    return {**keys, **place_of(place), "prompt": prompt, **texts, **ratings, "model": {}}


def by_row(rows: Sequence[Row], values: Sequence["Tensor"]) -> Iterator[list["Tensor"]]:
    """Groups values, one per sequence, by the row that they belong to."""
    remaining = iter(values)
    return (list(islice(remaining, len(row.sequences))) for row in rows)


def share_won(gaps: Sequence[float]) -> list[float]:
    """One row's terms in an accuracy over its pairs. The row counts once, however many pairs it has."""
    return [fmean(won(gap)[0] for gap in gaps), 1]


def likelihood(
    kind: DataKind, row: Row, logps: Sequence["Tensor"], reference: Sequence["Tensor"] = ()
) -> dict[str, Any]:
    """From the token log-probabilities of each of the row's sequences. The loss is that of its good answers."""
    if kind == LABELLED:
        terms = _of_labels(row, logps, reference)
        return terms | (_of_pairs(row, logps, reference) if len(set(row.ranks)) > 1 else {})
    if kind in (PREFERENCES, RANKINGS):
        return _loss(logps[:1]) | _of_pairs(row, logps, reference)
    return _loss(logps)


def _total(logps: Sequence["Tensor"]) -> float:
    return sum(float(tokens.sum()) for tokens in logps)


def _loss(logps: Sequence["Tensor"]) -> dict[str, Any]:
    return {"loss": [-_total(logps), sum(map(len, logps))]} if logps else {}


def _of_pairs(row: Row, logps: Sequence["Tensor"], reference: Sequence["Tensor"]) -> dict[str, Any]:
    """Each answer's value is read from the device once, because a ranking may have thousands of pairs."""
    ranks, terms = row.ranks, {}
    pairs = [(i, j) for i, j in permutations(range(len(ranks)), 2) if ranks[i] < ranks[j]]
    values = {"likelihood_accuracy": [float(tokens.mean()) for tokens in logps]}
    if reference:
        ratios = [float(new.sum() - old.sum()) for new, old in zip(logps, reference, strict=True)]
        values["accuracy"] = ratios
        terms["log_ratio_margin"] = [fmean(ratios[i] - ratios[j] for i, j in pairs), 1]
    shorter = [(i, j) for i, j in pairs if len(logps[i]) < len(logps[j])]
    for name, own in values.items():
        for key, among in ((name, pairs), (f"shorter_{name}", shorter)):
            if among:
                terms[key] = share_won([own[i] - own[j] for i, j in among])
    return terms


def _of_labels(row: Row, logps: Sequence["Tensor"], reference: Sequence["Tensor"]) -> dict[str, Any]:
    good, bad = _by_label(row, logps)
    terms = _loss([tokens for answer in good for tokens in answer])
    terms["likelihood_auc"] = [[_total(answer) / sum(map(len, answer)) for answer in own] for own in (good, bad)]
    if reference:
        terms["reward_auc"] = ratios = [
            [_total(new) - _total(old) for new, old in zip(ours, theirs, strict=True)]
            for ours, theirs in zip((good, bad), _by_label(row, reference), strict=True)
        ]
        named = zip(("good_log_ratio", "bad_log_ratio"), ratios, strict=True)
        terms |= {name: [sum(own), len(own)] for name, own in named if own}
    return terms


def _by_label(row: Row, values: Sequence["Tensor"]) -> list[list[list["Tensor"]]]:
    """The good answers and then the bad ones, each as the values of its sequences."""
    remaining = iter(values)
    answers = [(answer.label, list(islice(remaining, len(answer.sequences)))) for answer in row.answers]
    return [[own for label, own in answers if label == is_good] for is_good in (True, False)]


def answer(text: str, *, stopped: bool) -> dict[str, Any]:
    """Length is in characters, because tokenizers and servers each count tokens their own way."""
    return {"answer": text, "answer_length": [len(text), 1], "stop_rate": [int(stopped), 1]}


def diversity(samples: Sequence[str]) -> dict[str, Any]:
    """Distinct-1 within each sample, and each one's BLEU against the others. Those without a word are left out."""
    from sacrebleu import sentence_bleu

    worded = [words for sample in samples if (words := _WORD.findall(sample.lower()))]
    terms: dict[str, Any] = {"draws": list(samples)}
    if worded:
        terms["distinct_1"] = [fmean(len(set(words)) / len(words) for words in worded), 1]
    if len(texts := [" ".join(words) for words in worded]) > 1:
        scores = (sentence_bleu(text, texts[:i] + texts[i + 1 :], tokenize="none") for i, text in enumerate(texts))
        terms["self_bleu"] = [fmean(score.score for score in scores) / 100, 1]
    return terms


def kl(tokens: Sequence["Tensor"]) -> dict[str, Any]:
    """From each token's KL. The sum is clamped, because rounding can leave it just under 0."""
    return {"kl": [max(sum(float(own.sum()) for own in tokens), 0), sum(map(len, tokens))]}


def kl_estimate(logps: "Tensor", reference: "Tensor") -> "Tensor":
    """For each token that the model sampled. With r = reference / model, r - 1 - log r is unbiased and >= 0."""
    log_ratio = reference - logps
    return log_ratio.expm1() - log_ratio


def sampled_kl(logps: Sequence["Tensor"], reference: Sequence["Tensor"]) -> dict[str, Any]:
    """KL estimated on the model's samples."""
    pairs = zip(logps, reference, strict=True)
    sums = [float(kl_estimate(new.cpu().double(), old.cpu().double()).sum()) for new, old in pairs]
    return {"drawn_kl": [sum(sums), len(sums)]}
