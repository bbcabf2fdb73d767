"""Speeds up the part of a step that reads weights, with any attention backend.

`options` reads the switches, and `hooks` acts on them once a worker has loaded its models.

- `linears` swaps the linear layers. It finds their weights (`layouts`) and the gated modules
  (`gates`), checks each against vLLM's (`products`), times both (`race`), picks by row count
  (`winners`) and installs the choice (`routing`).
- `drafter` gives the drafter a head of fewer rows, with `stored_rows` for quantised heads.
- `conversion` converts the heads to 8 bits. `head` is what a swapped head runs.
"""
