"""Keeps the variables of the code around a loop.

`scopes` finds them, and `walking` follows them, by what `classifying`, `kinds` and `iterators` know of each value.
`recording` writes down what has changed since the first iterator began, and `rebuilding` puts that back in another
process. `keeper` does these for the code that is running. `route` says when to record, and `replay` when to restore.
`deriving` tells what the code before the first iterator computes from the given state.
"""
