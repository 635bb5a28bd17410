"""A rank's part of a batch for a causal language model."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from weft.torch._attention.guard import batches, setup
from weft.torch._attention.plan import Plan
from weft.torch._tensors import values_of

IGNORED_LABEL = -100

# For the count in a prepared batch, the shape of this rank's labels and how many of them count.
_counted = WeakTensorKeyDictionary()


def next_tokens(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)


def loss_arguments(shifted: Tensor, own: Tensor) -> dict[str, Any]:
    """With these a model's loss is the share of the tokens at `own`."""
    own_labels = shifted[:, own]
    count = (shifted != IGNORED_LABEL).sum()
    return {"labels": own_labels, "shift_labels": own_labels, "num_items_in_batch": count}


def has_edited_labels(arguments: dict[str, Any]) -> bool:
    """A model would ignore new `labels`, or divide by the count of the old ones."""
    labels, count = arguments["labels"], arguments["num_items_in_batch"]
    if not isinstance(count, Tensor) or count not in _counted:
        return False
    shape, own_count = _counted[count]
    # Some of the rows, with the count of all, make a micro-batch.
    is_recounted = labels.shape == shape and (labels != IGNORED_LABEL).sum() != own_count
    return bool(is_recounted) or not labels.equal(arguments["shift_labels"])


def prepare_batch(plan: Plan, input_ids: Tensor, labels: Tensor) -> dict[str, Any]:
    with plan.group._refusing("prepare_batch"):
        input_ids, labels = values_of(input_ids, "input_ids"), values_of(labels, "labels")
        rows = plan.mask_rows
        shape = (rows if rows > 1 or input_ids.ndim != 2 else len(input_ids), plan.length)
        if not input_ids.shape == labels.shape == shape:
            raise ValueError(
                f"the shapes are {list(input_ids.shape)} and {list(labels.shape)}, but must both "
                f"be [{rows if rows > 1 else 'batch'}, {plan.length}]"
            )
        digests = [int(batches.digest(each)) for each in (input_ids, labels)]
    gathered = batches.exchange(plan.group, [len(input_ids), *digests])
    for name, of_ranks in zip(("sizes", "input_ids", "labels"), gathered, strict=True):
        batches.check_same("prepare_batch", name, of_ranks)

    positions = plan.document_positions.to(input_ids.device)
    own = plan.positions(plan.group.rank).to(input_ids.device)
    # Shifted first, since a shard's next token may be another rank's. A document's first token
    # is nobody's next.
    shifted = next_tokens(labels.masked_fill(positions == 0, IGNORED_LABEL))
    own_ids, of_the_loss = input_ids[:, own], loss_arguments(shifted, own)
    own_count = int((of_the_loss["labels"] != IGNORED_LABEL).sum())
    _counted[of_the_loss["num_items_in_batch"]] = own_ids.shape, own_count
    setup.prepared.add(plan.group)
    return {
        "input_ids": own_ids,
        "position_ids": positions[:, own].expand_as(own_ids),
        # Without a mask, a gap in the positions is taken for the start of another document.
        "attention_mask": torch.ones_like(own_ids),
        **of_the_loss,
        "use_cache": False,
    }
