"""Rewrites that change the order or the padding of axes, to reach a quicker kernel."""
