# Searches for a system prompt for sentiment tasks, with local models. Takes minutes on a laptop.
task: prompts
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, max_tokens: 12}
optimizer_model: HuggingFaceTB/SmolLM2-360M-Instruct
tasks:  # model-written rows
  source:
    - name: hotels
      train: data/opinions-hotels.csv
      prompt: &prompts
        - "{input}\n\nWas this customer's experience positive or negative?"
        - "Label the following opinion positive or negative.\n\n{input}"
        - "Opinion: {input}\nTone (positive or negative):"
    - name: gadgets
      train: data/opinions-gadgets.csv
      prompt: *prompts
  unseen:
    - name: books
      test: data/opinions-books.csv
      prompt: *prompts
    - name: games
      test: data/opinions-games.csv
      prompt: *prompts
search:
  rounds: 2
  system_candidates: 9
  user_candidates: 2
output: runs/prompts
