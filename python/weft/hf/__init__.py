"""weft for Hugging Face's `generate` and `Trainer`, and TRL's `SFTTrainer` and `DPOTrainer`."""

from weft.hf._generate import generate
from weft.hf._parallelize import memory_policy, parallelize

__all__ = ["generate", "memory_policy", "parallelize"]
