"""This package makes an encoder's token-wise layers skip padded tokens. `skip.py` is its entry point."""
