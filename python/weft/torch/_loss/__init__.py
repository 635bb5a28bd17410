"""A cross-entropy that never holds all logits, and putting it under a transformers model."""
