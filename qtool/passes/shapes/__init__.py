"""This package infers symbolic shapes, which rewrites use to prove that two axes are equal."""
