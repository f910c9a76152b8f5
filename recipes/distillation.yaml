# SmolLM2-360M-Instruct answers questions, and the base SmolLM2-135M trains on its answers. Runs on a laptop.
task: pipeline
stages:
  teacher:
    task: generate
    model: HuggingFaceTB/SmolLM2-360M-Instruct  # or a served model: {name: NAME, base_url: URL}
    system_prompt: Answer in one short sentence.  # The student is trained with it too.
    data:
      prompts: data/pirate-train.jsonl  # model-written questions; their own answers are not used
    generation: {temperature: 0, max_new_tokens: 48}
  student:
    task: sft
    model: HuggingFaceTB/SmolLM2-135M
    data: {train: stage:teacher}
    lora: {r: 16}
    train: {learning_rate: 1e-3, num_train_epochs: 2}
output: runs/distillation
