"""Finding, loading, checking and telling apart models and their LoRA adapters."""
