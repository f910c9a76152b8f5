# Two rounds of BPO, each on the rankings of the latest model's own answers. Runs on a laptop.
task: pipeline
stages:
  sample1:
    task: generate
    model: &model HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      prompts: data/opinions-hotels.csv  # model-written rows of `input` and `target`
      prompt_template: &question "Opinion: {input}\nIs that positive or negative? Answer in one word."
    generation: &generation {n: 16, top_k: 10, max_new_tokens: 4}
    reward: &reward exact  # 1 if the answer is the row's `target`. Or name your own function, as FILE.py:NAME.
  bpo1:
    task: bpo
    model: *model
    data: {train: stage:sample1}  # Rows whose candidates all tie are left out.
    loss: &loss {pairs: all}
    lora: {r: 16}
    train: {learning_rate: 3e-4, num_train_epochs: 2}
    samples: {max_new_tokens: 4}
  sample2:
    task: generate
    model: stage:bpo1
    data:
      prompts: data/opinions-gadgets.csv
      prompt_template: *question
    generation: *generation
    reward: *reward
  bpo2:
    task: bpo
    model: stage:bpo1  # Continues training its adapter, with that model as the reference.
    data: {train: stage:sample2}
    loss: *loss
    lora: {r: 16}
    train: {learning_rate: 1e-4}
    samples: {max_new_tokens: 4}
  test:  # The settings above were tuned on these rows, so the score is optimistic.
    task: evaluate
    model: {name: stage:bpo2, max_tokens: 4}
    reference: {name: *model, max_tokens: 4}
    samples: {draws: 0, max_new_tokens: 4}
    tasks:
      - {name: books, test: data/opinions-books.csv, prompt: *question, metric: exact}
output: runs/iterated-bpo
