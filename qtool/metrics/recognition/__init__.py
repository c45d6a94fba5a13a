"""Recognising what an output holds. Each recognizer is a function from `Clues` to a `Reading`, or to None."""
