"""`thrud bench linear`: Thrud's linear layer beside PyTorch's and a plain read, on cold weights."""
