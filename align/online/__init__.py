"""`task: online`: each step samples answers from the policy, rewards them, and trains on them."""
