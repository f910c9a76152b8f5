# A system prompt search with a hosted optimizer model. Makes about 50 paid calls with OPENAI_API_KEY.
task: prompts
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, max_tokens: 12}
optimizer_model:  # Any OpenAI-compatible server works. The MetaSPO paper uses this model.
  name: gpt-4o-mini
  base_url: https://api.openai.com/v1
  api_key_env: OPENAI_API_KEY
tasks:  # model-written rows
  source:
    - name: hotels
      train: data/opinions-hotels.csv
      prompt: &prompt "Label the following opinion positive or negative.\n\n{input}"
    - {name: gadgets, prompt: *prompt, train: data/opinions-gadgets.csv}
  unseen:
    - {name: books, prompt: *prompt, test: data/opinions-books.csv}
    - {name: games, prompt: *prompt, test: data/opinions-games.csv}
search:
  max_characters: 600  # A small model follows a long prompt poorly.
output: runs/prompts-hosted
