"""MetaSPO: one system prompt that helps on tasks it has never seen, and a user prompt for each task."""
