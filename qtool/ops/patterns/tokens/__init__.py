"""This package follows a padding mask and its tokens through a graph, without running it. `walk.py` is its entry point.

For each tensor it works out `Facts` that hold for any input and any length. Each operator has a rule that carries
them from its inputs to its outputs. An operator without a rule carries none.
"""
