"""This package renders a report as one self-contained HTML page."""
