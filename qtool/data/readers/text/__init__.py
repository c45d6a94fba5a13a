"""Texts as data, and their tokenization."""
