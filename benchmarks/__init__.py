"""Measurements of qtool: against other quantizers, and as its inputs grow."""
