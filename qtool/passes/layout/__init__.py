"""This package holds the rewrites that reorder or pad axes, so that a faster kernel can run."""
