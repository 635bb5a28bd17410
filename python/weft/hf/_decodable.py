"""Checking that a model decodes over a split cache as it does over its own."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import DynamicCache

import weft
from weft.hf._decoder import Decoder, takes
from weft.torch._attention.guard.probe import Sample, tolerance
from weft.torch._attention.hf.layers import chunk_of
from weft.torch._module_state import preserved
from weft.torch._tensors import all_gather_ints

_PROMPT, _NEW = 5, 2


class _Checked(NamedTuple):
    conditions: object = None  # of the trial
    spans: frozenset[int] = frozenset()  # the layers' windows and chunks


_checked: WeakKeyDictionary[Any, _Checked] = WeakKeyDictionary()


def _run_trial(model: Any, group: weft.Group, max_length: int) -> set[int]:
    """Compares a few steps with one plain pass. Returns the windows that the layers have."""
    name, rng = type(model).__name__, torch.Generator().manual_seed(0)
    words = getattr(model.config.get_text_config(), "vocab_size", 128)
    ids = torch.randint(words, (1, _PROMPT + _NEW), generator=rng, device="cpu").to(model.device)
    whole = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if takes(model, "position_ids"):
        whole["position_ids"] = whole["attention_mask"].cumsum(1) - 1

    decoder = Decoder(model, group, max(max_length, _PROMPT + _NEW))
    got = [decoder.prefill({key: each[:, :_PROMPT] for key, each in whole.items()})]
    for index in range(_PROMPT, _PROMPT + _NEW):
        got.append(decoder.step({key: each[:, index, None] for key, each in whole.items()}))
    if not model.prepare_inputs_for_generation(**whole)["input_ids"].equal(ids):
        group.refuse("generate", f"{name} adds tokens of its own in each step")
    wanted = model(**whole, use_cache=False, return_dict=True).logits[0, _PROMPT - 1 :]
    error = float((torch.cat(got).float() - wanted).norm() / wanted.float().norm())
    if error > 8 * tolerance([Sample("logits", wanted)]):
        group.refuse(
            "generate",
            f"{name} gives other logits token by token than for the whole sequence, by {error:.2g} "
            "of their norm",
        )
    group.barrier()  # in case only some ranks refuse
    return decoder.windows


def _check_windows(model: Any, group: weft.Group, spans: frozenset[int], max_length: int) -> None:
    """A cache of transformers' may drop keys that the model's layers would see, as Moshi's does."""
    for layer in DynamicCache(config=model.config.get_text_config(decoder=True)).layers:
        window = getattr(layer, "sliding_window", None)
        if window and window < max_length - 1 and window not in spans:
            group.refuse(
                "generate",
                f"the cache of {type(model).__name__} has a window of {window} tokens that its "
                f"attention lacks, so max_length is {max_length}, but must be at most {window + 1}",
            )


def check(model: Any, group: weft.Group, max_length: int) -> None:
    """A collective. The trial runs again when the model's parts or configuration have changed."""
    known, config = _checked.get(model, _Checked()), model.config.get_text_config()
    conditions = hash(tuple(map(type, model.modules()))), hash(str(vars(config))), model.dtype
    if any(*all_gather_ints(group, [conditions != known.conditions])):
        with preserved(model):
            windows = _run_trial(model, group, max_length)
        spans = frozenset({*windows, *filter(None, map(chunk_of, model.modules()))})
        known = _checked[model] = _Checked(conditions, spans)
    _check_windows(model, group, known.spans, max_length)
