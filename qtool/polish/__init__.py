"""Exact rewrites for the convolutions that stayed float. They come last, because only then is it known which did."""
