"""This package turns reports into terminal text, Markdown and HTML. It measures nothing."""
