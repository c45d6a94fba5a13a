"""Choosing a format for each layer, so that the model is fastest while every goal holds."""
