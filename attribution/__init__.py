"""From an answer to the training rows behind it: AirRep (arXiv 2505.18513), and the baselines it must beat."""
