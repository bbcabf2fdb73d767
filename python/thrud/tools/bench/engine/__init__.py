"""`thrud bench engine`: times whole vLLM engines, stock and with Thrud, on random weights."""
