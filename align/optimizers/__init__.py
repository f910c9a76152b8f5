"""Optimizers beside AdamW, as `torch.optim` classes, and what a trainer must feed them."""
