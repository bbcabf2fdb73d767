"""vLLM's configs and flags, and the engines that tools start from them."""
