"""What the vLLM and transformers integrations share."""
