"""Tasks with right answers or a rubric: their rows, prompts and metrics, and a model graded on them."""
