"""Speeds up the part of a step that reads weights, with any attention backend.

`options` reads the switches. Once a worker has loaded its models, `hooks` swaps the method of each
linear layer (`linears`), gives the drafter a head of fewer rows (`drafter`, with `stored_rows` for
heads that come quantised) and converts the heads (`fp8`). `head` is what a swapped head runs.
"""
