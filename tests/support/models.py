"""Small models of real architectures."""

import torch
import transformers
from ranks import run_ranks
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

VOCABULARY = 256


def small_model(kind="llama"):
    """The same weights on every rank. The Llama has grouped KV heads."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    if kind == "gpt2":
        return GPT2LMHeadModel(
            GPT2Config(
                vocab_size=VOCABULARY,
                n_positions=256,
                n_embd=48,
                n_layer=2,
                n_head=3,
                attn_pdrop=0.0,
                resid_pdrop=0.0,
                embd_pdrop=0.0,
                initializer_range=0.2,
            )
        )
    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=64,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            initializer_range=0.2,
        )
    )


def assert_same_gradients(model, reference):
    for (name, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(
            got.grad, want.grad, rtol=1e-4, atol=2e-5, msg=lambda text, name=name: f"{name}: {text}"
        )


def byte_tokenizer():
    """Each byte is a token. Those of "!" and '"' pad and end a text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="!", eos_token='"')


def save_small_models(folder):
    """One of each kind, with bytes as tokens."""

    def save(_rank):
        for kind in ("llama", "gpt2"):
            model = small_model(kind)
            model.config.attn_pdrop = 0.1  # as the real GPT-2 has
            model.save_pretrained(folder / kind)
            byte_tokenizer().save_pretrained(folder / kind)

    run_ranks(1, save)
