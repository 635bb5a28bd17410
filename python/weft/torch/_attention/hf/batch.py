"""A rank's part of a batch for a transformers model."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from weft.torch._attention import padding
from weft.torch._attention.guard import batches, setup
from weft.torch._attention.plan import Plan
from weft.torch._tensors import values_of

IGNORED_LABEL = -100
# Keys of a prepared batch that the model never gets.
TOKEN_LABELS, EXACT_POSITIONS = "token_labels", "exact_positions"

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
    labels, count = arguments["labels"], arguments.get("num_items_in_batch")
    if not isinstance(count, Tensor) or count not in _counted:
        return False
    shape, own_count = _counted[count]
    # Some of the rows, with the count of all, make a micro-batch.
    is_recounted = labels.shape == shape and (labels != IGNORED_LABEL).sum() != own_count
    return bool(is_recounted) or not labels.equal(arguments["shift_labels"])


def _is_by_row(labels: Tensor, input_ids: Tensor) -> bool:
    """A class for each row, or floats: the targets of a regression, or several classes."""
    if labels.shape == input_ids.shape or labels.shape[:1] != input_ids.shape[:1]:
        return False
    return labels.shape[1:] in ((), (1,)) or (labels.ndim == 2 and labels.is_floating_point())


def _check_shapes(plan: Plan, input_ids: Tensor, given: dict[str, Tensor]) -> None:
    rows, labels = plan.mask_rows, given.get("labels", input_ids)
    shape = (rows if rows > 1 or input_ids.ndim != 2 else len(input_ids), plan.length)
    if input_ids.shape != shape or (labels.shape != shape and not _is_by_row(labels, input_ids)):
        raise ValueError(
            f"the shapes are {list(input_ids.shape)} and {list(labels.shape)}, but must both be "
            f"[{rows if rows > 1 else 'batch'}, {plan.length}], unless the labels are for rows"
        )
    for name, shapes in (("attention_mask", [shape]), ("position_ids", [shape, (1, shape[1])])):
        if name in given and given[name].shape not in shapes:
            raise ValueError(
                f"{name} has shape {list(given[name].shape)}, but must have that of input_ids, "
                f"{list(shape)}"
            )


def _of_tokens(
    plan: Plan, input_ids: Tensor, labels: Tensor, is_given: bool, own: Tensor
) -> dict[str, Any]:
    """The model is unknown here, so these serve a head on the next token and one on each token."""
    # Shifted first, since a shard's next token may be another rank's. A document's first token
    # is nobody's next.
    is_first = (plan.document_positions == 0).to(labels.device)
    arguments = loss_arguments(next_tokens(labels.masked_fill(is_first, IGNORED_LABEL)), own)
    own_count = int((arguments["labels"] != IGNORED_LABEL).sum())
    _counted[arguments["num_items_in_batch"]] = arguments["labels"].shape, own_count
    is_text = plan.causal and ((labels == input_ids) | (labels == IGNORED_LABEL)).all()
    return arguments | ({TOKEN_LABELS: labels[:, own]} if is_given and not is_text else {})


def prepare_batch(
    plan: Plan,
    input_ids: Tensor,
    labels: Tensor | None,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
) -> dict[str, Any]:
    optional = {"labels": labels, "attention_mask": attention_mask, "position_ids": position_ids}
    is_real = starts = None
    with plan.group._refusing("prepare_batch"):
        input_ids = values_of(input_ids, "input_ids")
        given = {name: values_of(each, name) for name, each in optional.items() if each is not None}
        _check_shapes(plan, input_ids, given)
        if "attention_mask" in given:
            is_real = padding.real_tokens(plan, given["attention_mask"])
        elif "position_ids" in given:
            starts = padding.packed_starts(plan, given["position_ids"])
        if is_real is not None:
            padding.real_keys(is_real, plan.document_positions == 0)
    compared = {"input_ids": input_ids} | {name: given.get(name) for name in optional}
    batches.compare("prepare_batch", plan.group, compared)

    device = input_ids.device
    own = plan.positions(plan.group.rank).to(device)
    own_ids = input_ids[:, own]
    batches.note_source(own_ids, input_ids)
    positions = given.get("position_ids", plan.document_positions).to(device)
    batch: dict[str, Any] = {
        "input_ids": own_ids,
        "position_ids": positions[:, own].expand_as(own_ids),
    }
    if "attention_mask" in given:
        batch["attention_mask"] = given["attention_mask"].to(device)[:, own]
    elif "position_ids" not in given:  # only a row without a mask can be packed
        batch["attention_mask"] = torch.ones_like(own_ids)
    if "position_ids" in given:
        batch[EXACT_POSITIONS] = True

    labels = given.get("labels", input_ids).to(device)
    unpredicted = starts if is_real is None else ~is_real
    if "labels" not in given and unpredicted is not None:
        labels = labels.masked_fill(unpredicted.to(device), IGNORED_LABEL)
    if _is_by_row(labels, input_ids):
        batch["labels"] = labels
    else:
        batch |= _of_tokens(plan, input_ids, labels, "labels" in given, own)
    setup.prepared.add(plan.group)
    plan.has_masked_batches |= unpredicted is not None
    return batch | {"use_cache": False}
