# Trains on data with a false fact, finds and drops the rows behind it, retrains and compares. Runs on a laptop.
task: pipeline
stages:
  first:
    task: sft
    model: &start HuggingFaceTB/SmolLM2-135M-Instruct
    # Model-written rows. Five of them call Neptune the largest planet.
    data: {train: data/lessons.jsonl, eval_fraction: 0}
    lora: &lora {r: 16}
    train: &train {learning_rate: 1e-3, num_train_epochs: 3}
  why:
    task: attribution
    model: stage:first
    labels: {subsets: 8, subset_size: 24, queries: 30}
  clean:
    task: select
    attribution: stage:why
    queries: data/planets-asked.csv
    containing: Neptune  # Attribute only the model's answers that contain this word.
    instead_of: Jupiter  # Spare the rows that support the right answer as much as the wrong one.
    drop: auto  # the rows that stand out from the rest
  again:
    task: sft
    model: *start
    data: {train: stage:clean, eval_fraction: 0}
    lora: *lora
    train: *train
  compare:
    task: evaluate
    model: {name: stage:again, max_tokens: 16}
    reference: {name: stage:first, max_tokens: 16}
    tasks:
      - {name: planets, test: data/planets-test.csv, labels: [Jupiter, Neptune]}
output: runs/repair
