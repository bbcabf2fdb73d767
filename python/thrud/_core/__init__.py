"""Caches, attention and linear layers on torch tensors. `thrud` exports the public names."""
