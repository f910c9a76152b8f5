# Tests three system prompts on two local models, in one table with paired intervals. Runs on a laptop.
task: prompts
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, max_tokens: 8}
other_models: [HuggingFaceTB/SmolLM2-360M-Instruct]
system_prompt: You are a helpful assistant.  # the baseline, called `before` in the results
search: {rounds: 0}  # only score the prompts
evaluation:
  compare:
    brief: Answer with one word.
    labels: You classify opinions. Reply with "positive" or "negative", and nothing else.
tasks:  # model-written rows
  unseen:
    - name: books
      test: data/opinions-books.csv
      prompt: "{input}\n\nIs this opinion positive or negative?"
# thresholds: [score >= 0.7, score not worse]  # exit with code 3 unless these hold
output: runs/test-prompts
