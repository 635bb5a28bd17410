"""weft for Hugging Face's `Trainer`, and TRL's `SFTTrainer` and `DPOTrainer`."""

from weft.hf._parallelize import memory_policy, parallelize

__all__ = ["memory_policy", "parallelize"]
