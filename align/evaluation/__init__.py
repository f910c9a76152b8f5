"""What a model is worth: a training run's held-out figures, and the `evaluate` task."""
