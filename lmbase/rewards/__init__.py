"""Rewards: a number for each reply, from a function, a built-in metric, a judge or a classifier."""
