"""Finds the suspect rows of a corpus, with no query: flipped preferences, wrong answers and duplicates."""
