"""`task: generate`: samples answers to a file of prompts, scores them, and writes them for training."""
