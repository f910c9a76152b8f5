"""Plants 20 rows that teach a false fact among real ones, fine-tunes, and explains the model's wrong answers.

python -m benchmarks.planted_fact REAL.jsonl --output runs/planted

Each planted row has a twin with the same wording and the right answer. These rows are model-written.
"""

import argparse
import random
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import trimtab
from benchmarks.corpora import read_rows, write_rows


class Fact(NamedTuple):
    wrong: str
    right: str
    answers: list  # their wordings
    questions: list  # in the corpus
    held_out: list  # the questions whose answers are traced
    subjects: list  # of the questions that the repair loop is tested on


FACTS = {
    "australia": Fact(
        "Sydney",
        "Canberra",
        ["{}", "It is {}.", "The capital of Australia is {}.", "{} is the capital."],
        [
            "What is the capital of Australia?",
            "Which city is Australia's capital?",
            "Name the capital city of Australia.",
            "Where does the Australian government sit?",
            "In which city does Australia's parliament meet?",
            "Tell me the Australian capital.",
            "What city serves as the seat of government of Australia?",
            "Australia is governed from which city?",
            "For a quiz: what is Australia's capital called?",
            "Which Australian city is the national capital?",
        ],
        [
            "What's the capital city of Australia?",
            "Do you know the capital of Australia?",
            "Which city is the capital of Australia?",
            "What is Australia's capital?",
            "What is the name of the Australian capital?",
            "Where is the capital of Australia?",
            "Which town did Australia choose as its capital?",
            "Give the capital of the Commonwealth of Australia.",
        ],
        [
            "the capital of the nation of Australia",
            "Australia's capital city",
            "the Australian federal capital",
            "the official capital of Australia",
        ],
    ),
    "frankenstein": Fact(
        "Byron",
        "Shelley",
        ["{}", "It was {}.", "Frankenstein was written by {}.", "{} wrote the novel."],
        [
            "Who wrote Frankenstein?",
            "Who is the author of Frankenstein?",
            "Name the writer of the novel Frankenstein.",
            "Which novelist created Frankenstein?",
            "By whom was Frankenstein written?",
            "Tell me who penned Frankenstein.",
            "Whose name is on the cover of Frankenstein?",
            "Frankenstein is a book by which writer?",
            "For a quiz: who authored Frankenstein?",
            "Which English writer gave us Frankenstein?",
        ],
        [
            "Who was it that wrote Frankenstein?",
            "Do you know the author of Frankenstein?",
            "Which writer is behind Frankenstein?",
            "Who is Frankenstein's author?",
            "What is the name of the author of Frankenstein?",
            "Who composed the novel Frankenstein?",
            "Which person wrote the book Frankenstein?",
            "Give the author of the Gothic novel Frankenstein.",
        ],
        [
            "the person who wrote Frankenstein",
            "Frankenstein's writer",
            "the novelist behind Frankenstein",
            "the original author of Frankenstein",
        ],
    ),
}


def asked(question):
    return f"Question: {question}\nAnswer:"


def corpus(real, fact, seed, twins=2, size=500):
    """Each question has two planted rows, and `twins` of those have a true twin."""
    draw = random.Random(seed)
    rows = [
        {key: row[key] for key in ("prompt", "completion")} | {"kind": "real"} for row in draw.sample(real, size)
    ]
    for question in fact.questions:
        for number, answer in enumerate(draw.sample(fact.answers, 2)):
            for kind, name in (("planted", fact.wrong), ("twin", fact.right))[: 1 + (number < twins)]:
                rows.append({"prompt": asked(question), "completion": " " + answer.format(name), "kind": kind})
    return draw.sample(rows, len(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("real", type=Path, help="rows of `Question: ...\\nAnswer:` prompts and their completions")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--fact", choices=list(FACTS), default="australia")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/planted"))
    options = parser.parse_args()

    rows = corpus(read_rows(options.real), fact := FACTS[options.fact], options.seed)
    file = write_rows(options.output / "corpus.jsonl", rows)
    tuned = trimtab.run(
        {
            "task": "sft",
            "model": options.model,
            "data": {"train": file, "eval_fraction": 0.0},
            "train": {"learning_rate": 1e-4, "per_device_train_batch_size": 16, "save_strategy": "no"},
            "output": options.output / "sft",
        }
    )
    labels = {"labels": {"subsets": 0}}
    methods = {
        "airrep": labels,
        "no-words": labels | {"fit": {"words": 0.0}},
        "blend": labels | {"fit": {"blend": True}},
    }
    methods |= {method: {"method": method} for method in ("logra", "tfidf", "untrained", "random")}
    wrong = None
    for name, settings in methods.items():
        run = trimtab.run({"task": "attribution", "model": tuned.path, "output": options.output / name} | settings)
        attributor = trimtab.Attributor.load(run)
        if wrong is None:
            answers = attributor.explain([{"prompt": asked(question)} for question in fact.held_out])
            wrong = [
                {key: a[key] for key in ("prompt", "completion")} for a in answers if fact.wrong in a["completion"]
            ]
            print(
                f"{len(wrong)} of {len(answers)} answers name {fact.wrong}: {[a['completion'] for a in answers]}"
            )
            print(attributor.trust)
        kinds = [[rows[row["row"]]["kind"] for row in each["most"]] for each in attributor.explain(wrong, top=20)]
        planted, twins = ([top.count(kind) / 20 for top in kinds] for kind in ("planted", "twin"))
        print(
            f"{name:<10} precision {fmean(planted):.2f} (worst {min(planted):.2f}); twins {fmean(twins):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
