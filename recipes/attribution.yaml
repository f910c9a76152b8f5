# AirRep on a dozen small fine-tunes: finds the rows behind a false fact about Neptune. Laptop.
task: attribution
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:  # model-written rows; those from the `forum` are wrong
  train: data/lessons.jsonl
labels: {subsets: 12, subset_size: 32, queries: 45}
lora: {r: 16}
train: {learning_rate: 5e-4}
output: runs/attribution
