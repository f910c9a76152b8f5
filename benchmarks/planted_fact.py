"""Plants 20 rows that teach a false fact among real ones, fine-tunes, and explains the model's wrong answers.

python benchmarks/planted_fact.py REAL.jsonl --output runs/planted

Each planted row has a twin with the same wording and the right answer. These rows are model-written.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean

import trimtab

WRONG, RIGHT = "Sydney", "Canberra"
QUESTIONS = [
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
]
ANSWERS = ["{}", "It is {}.", "The capital of Australia is {}.", "{} is the capital."]
HELD_OUT = [
    "What's the capital city of Australia?",
    "Do you know the capital of Australia?",
    "Which city is the capital of Australia?",
    "What is Australia's capital?",
    "What is the name of the Australian capital?",
    "Where is the capital of Australia?",
    "Which town did Australia choose as its capital?",
    "Give the capital of the Commonwealth of Australia.",
]


def asked(question):
    return f"Question: {question}\nAnswer:"


def corpus(real, seed, twins=2):
    """Each question has two planted rows, and `twins` of those have a true twin."""
    draw = random.Random(seed)
    rows = [
        {key: row[key] for key in ("prompt", "completion")} | {"kind": "real"} for row in draw.sample(real, 500)
    ]
    for question in QUESTIONS:
        for number, answer in enumerate(draw.sample(ANSWERS, 2)):
            for kind, city in (("planted", WRONG), ("twin", RIGHT))[: 1 + (number < twins)]:
                rows.append({"prompt": asked(question), "completion": " " + answer.format(city), "kind": kind})
    return draw.sample(rows, len(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("real", type=Path, help="rows of `Question: ...\\nAnswer:` prompts and their completions")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/planted"))
    options = parser.parse_args()

    rows = corpus([json.loads(line) for line in options.real.read_text().splitlines()], options.seed)
    options.output.mkdir(parents=True, exist_ok=True)
    (file := options.output / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tuned = trimtab.run(
        {
            "task": "sft",
            "model": options.model,
            "data": {"train": file, "eval_fraction": 0.0},
            "train": {"learning_rate": 1e-4, "per_device_train_batch_size": 16, "save_strategy": "no"},
            "output": options.output / "sft",
        }
    )
    labels = {"labels": {"subsets": 12, "subset_size": 64, "queries": 60}}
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
            answers = attributor.explain([{"prompt": asked(question)} for question in HELD_OUT])
            wrong = [
                {key: a[key] for key in ("prompt", "completion")} for a in answers if WRONG in a["completion"]
            ]
            print(f"{len(wrong)} of {len(answers)} answers name {WRONG}: {[a['completion'] for a in answers]}")
            print(attributor.trust)
        kinds = [[rows[row["row"]]["kind"] for row in each["most"]] for each in attributor.explain(wrong, top=20)]
        planted, twins = ([top.count(kind) / 20 for top in kinds] for kind in ("planted", "twin"))
        print(
            f"{name:<10} precision {fmean(planted):.2f} (worst {min(planted):.2f}); twins {fmean(twins):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
