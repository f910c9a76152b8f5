# Samples 16 answers per prompt, trains on a right one, and tests the result on other prompts. Runs on a laptop.
task: pipeline
stages:
  sample:
    task: generate
    model: &model HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      prompts:  # model-written rows of `input` and `target`
        - data/opinions-hotels.csv
        - data/opinions-gadgets.csv
      prompt_template: &question "Opinion: {input}\nIs that positive or negative? Answer in one word."
    generation: {n: 16, top_k: 10, max_new_tokens: 4}
    reward: exact  # 1 if the answer is the row's `target`. Or name your own function, as FILE.py:NAME.
  sft:
    task: sft
    model: *model
    data:
      train: stage:sample
      label_threshold: 1  # Leaves out the rows where no answer was right.
    lora: {r: 16}
    train: {learning_rate: 1e-3, num_train_epochs: 4}
    samples: {max_new_tokens: 4}
  test:  # The settings above were tuned on these rows, so the score is optimistic.
    task: evaluate
    model: {name: stage:sft, max_tokens: 4}
    samples: {draws: 0, max_new_tokens: 4}
    tasks:
      - {name: books, test: data/opinions-books.csv, prompt: *question, metric: exact}
output: runs/rejection-sampling
