"""Tasks that are made of other recipes: pipelines and sweeps."""
