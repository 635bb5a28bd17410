"""Models of Hugging Face's transformers on a shard. Nothing here imports transformers."""
