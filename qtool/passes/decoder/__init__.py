"""Rewrites for decoders: attention, rotary embeddings, the cache and a tied table."""
