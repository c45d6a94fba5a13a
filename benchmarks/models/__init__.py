"""The public models of the comparison, and the feeds made for them."""
