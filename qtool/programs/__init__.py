"""Folders of models, and the program that uses them as their judge."""
