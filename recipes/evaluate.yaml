# What the demo's model is worth beside the one that it started from. Run `demo` first.
task: evaluate
model: runs/demo                # its held-out rows and its reference come with it
samples: {draws: 3, max_new_tokens: 48}
judge:
  model: HuggingFaceTB/SmolLM2-360M-Instruct  # small enough for a laptop, and too small to trust
  rubric: Which reply sounds more like a pirate?
output: runs/demo-evaluated
