"""Answers a prompt with a transformers model on Thrud's cache: the work of `thrud generate`."""
