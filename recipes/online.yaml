# Online BPO with LoRA: SmolLM2-135M learns from a checker to give a review's sentiment in one word. Takes minutes.
task: online
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:  # model-written reviews. Only the checker sees their `target`.
  train: data/opinions-*.csv
  prompt_template: "Review: {input}\nIs this review positive or negative? Answer in one word."
  eval_fraction: 0.25
reward: checks.py:one_word
generation: {n: 8, max_new_tokens: 6}
lora: {r: 16}
train:
  learning_rate: 5e-4
  per_device_train_batch_size: 8
  max_steps: 40
output: runs/online
