# The demo's best held-out accuracy with KL under 0.05, in eight trials. Laptop.
task: sweep
recipe:
  task: bpo
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data:  # model-written pairs
    train: data/pirate-train.jsonl
    eval: data/pirate-test.jsonl
  lora: {r: 16}
  samples: {count: 0}
space:
  train.learning_rate: {low: 1e-5, high: 1e-3, log: true}
  loss.beta: {low: 0.03, high: 1, log: true}
maximize: eval.likelihood_accuracy
at_most: {eval.kl: 0.05}
trials: 8
output: runs/sweep
