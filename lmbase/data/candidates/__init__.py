"""Rows with several candidate answers.

`ratings` reads what a row says about its candidates, `comparisons` orders candidates that were compared two at a
time, and `selection` takes either the best and the worst of them, or all of them in order.
"""
