"""The probe of a transformers model on a padded or a packed row.

On a shard the model gets a mask of ones, and weft's attention applies the batch's. That is right
only if the model uses its mask for nothing else than weft knows: attention, positions and routers.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from weft.torch._attention.checks import band, seen_by
from weft.torch._attention.guard.probe import Sample, Unsplittable, first_difference, noise
from weft.torch._attention.hf import pooling
from weft.torch._attention.hf.passes import Reach, WholePass
from weft.torch._attention.hf.positions import Numbering, among_real_tokens, holding_over_padding
from weft.torch._attention.hf.trial import Run, Trial, differ

_SHORT_CHUNK = 4


class Padding(NamedTuple):
    """How a model treats padding."""

    numbering: Numbering | None = None  # if its positions skip it
    is_read: bool = False  # by its head, beyond `pooling.usual_tokens`
    # The windows of the layers that give a query without keys the mean of all values, not zeros.
    averaging: frozenset[int | None] = frozenset()


class _Recording(WholePass):
    """Keeps what each layer's queries see."""

    def __init__(self, causal: bool) -> None:
        super().__init__(causal)
        self.is_for_masks = True
        self.layers: list[tuple[Tensor | None, int | None]] = []
        """[query, key], or None for a bias, and the layer's chunk."""
        self.averaging: set[int | None] = set()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, window: int) -> Tensor:
        tokens = q.shape[2]
        seen = band(tokens, self._causal, tokens, q.device) if mask is None else seen_by(mask)
        reach = self.reach or Reach(self._causal)
        self.layers.append((None if seen is None else seen.cpu(), reach.chunk))
        if reach.is_written_out or (mask is not None and mask.is_floating_point()):
            self.averaging.add(reach.window)
        return super().attend(q, k, v, mask, window)


@contextmanager
def _short_chunks(trial: Trial) -> Generator[None]:
    """Only chunks that end within the trial show where the model starts to count them."""
    if not (size := getattr(trial.config, "attention_chunk_size", None)):
        yield
        return
    trial.config.attention_chunk_size = _SHORT_CHUNK
    try:
        yield
    finally:
        trial.config.attention_chunk_size = size


def _run_whole(plain: Trial, masked: Trial, allowed: Tensor, indices: Tensor) -> Run | None:
    """None unless each mask is the plain row's within `allowed`. Chunks count by `indices`."""
    causal, tokens = plain.head.plan.causal, len(indices)
    with _short_chunks(plain):
        unmasked = plain.run_whole(_Recording(causal)).forward_pass.layers
        whole = masked.run_whole(_Recording(causal))
    if len(unmasked) != len(whole.forward_pass.layers):
        return None
    for (wanted, chunk), (seen, _) in zip(unmasked, whole.forward_pass.layers, strict=True):
        if chunk:
            chunks = indices // chunk
            wanted = band(tokens, causal, tokens, indices.device) & (chunks[:, None] == chunks)
        if wanted is None or seen is None or not torch.all(seen == wanted & allowed):
            return None
    return whole


def _compare(trial: Trial, whole: Run) -> None:
    trial.compare(whole, [trial.run_shard(own, whole) for own in trial.shards])


def _reads_padding(trial: Trial, whole: Run, is_real: Tensor) -> bool:
    if whole.backbones is None:
        return False
    head, hidden = trial.head, whole.backbones[pooling.HIDDEN]
    ids = trial.inputs.get("input_ids")
    attends = is_real | pooling.usual_tokens(head.plan, head.model, ids, is_real.shape[1])
    spoiled = hidden.where(attends[..., None].to(hidden.device), noise(hidden.shape).to(hidden))
    output = trial.run_shard(trial.shards[0], whole, spoiled).output
    return differ(whole.output["logits"], output["logits"])


def probe_padding(plain: Trial) -> Padding:
    trial, name = plain.padded(), plain.head.name
    assert trial.is_real is not None
    first = int(trial.is_real[0].nonzero()[0])
    if not (whole := _run_whole(plain, trial, trial.is_real, trial.in_order - first)):
        raise Unsplittable(
            f"attention_mask has zeros, but {name} does not just keep its queries from those keys: "
            "pass no mask, pad on the right, and give the padding the label -100"
        )
    errors = []
    for numbering in None, among_real_tokens, holding_over_padding:
        trial.numbering = numbering
        try:
            _compare(trial, whole)
            break
        except Unsplittable as error:
            errors.append(error)
    else:
        raise Unsplittable(
            f"attention_mask has zeros, but {name} uses it for more than attention and positions. "
            f"With padding, {errors[0]}"
        )
    # A sink takes all the weight of a query without keys.
    has_sinks = any(hasattr(each, "sinks") for each in plain.head.model.modules())
    averaging = frozenset(() if has_sinks else whole.forward_pass.averaging)
    return Padding(trial.numbering, _reads_padding(trial, whole, trial.is_real), averaging)


def probe_packing(plain: Trial) -> None:
    trial = plain.packed()
    positions = trial.inputs["position_ids"][0].cpu()
    documents = (positions == 0).cumsum(0)
    if not (whole := _run_whole(plain, trial, documents[:, None] == documents, positions)):
        raise Unsplittable(
            f"position_ids start several documents in a row, but {plain.head.name} would not treat "
            "each as a row of its own: for that, run it inside cp.masked(position_ids=...)"
        )
    _compare(trial, whole)


def probe_documents(plain: Trial) -> None:
    """A layer that runs whole does so for one document at a time. What it leaves for a later layer,
    as Kolibri's does its keys, would be the last document's."""
    trial = plain.packed()
    assert trial.origins is not None
    whole = trial.run_whole()
    for is_changed in trial.origins[0] == 0, trial.origins[0] > 0:
        wanted, got = (
            [Sample(name, values[~is_changed]) for name, values in each.token_samples()]
            for each in (whole, trial.with_other_tokens(is_changed).run_whole())
        )
        if where := first_difference(wanted, got):
            raise Unsplittable(
                f"the rows hold several documents, but in {plain.head.name} {where} depends on "
                "another document's tokens: give each document a row of its own"
            )
