# KTO with LoRA: SmolLM2-135M learns from thumbs up and down to prefer a pirate's answers. Runs on a laptop.
task: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:  # model-written answers, of which a third have a thumb up
  train: data/pirate-thumbs.csv
  columns: {label: thumb}
  eval_fraction: 0.2
lora: {r: 16}
train:
  learning_rate: 3e-4
  num_train_epochs: 4
output: runs/kto
