"""Finding, loading, validating and hashing models and their LoRA adapters."""
