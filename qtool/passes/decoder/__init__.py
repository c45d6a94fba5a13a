"""This package holds the rewrites for decoders: attention, rotary embeddings, the KV cache and tied embeddings."""
