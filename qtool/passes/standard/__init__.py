"""Bringing any export to one form: opsets, old and fused operators, half precision."""
