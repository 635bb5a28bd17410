"""Under LayerDrop all ranks skip the same layers."""

import copy

import model_types
import pytest
import torch
from model_types import VOCABULARY, assert_same_share, tiny_model, whole_loss
from ranks import on_torch_ranks
from torch.utils.checkpoint import checkpoint

import weft
from weft.torch import ContextParallel

LENGTH = 23
SETTINGS = {"layerdrop": 0.3, "decoder_layerdrop": 0.3, "num_hidden_layers": 6, "decoder_layers": 6}


@pytest.fixture(autouse=True)
def imported():
    model_types.import_types(["opt", "bart", "xglm"])


def check_step(cp, model, call, ids, seed):
    """The other ranks' generators differ from rank 0's, as they would after dropout."""
    plain = copy.deepcopy(model)
    torch.manual_seed(seed)
    (want := whole_loss(plain, ids, ids)).backward()
    assert any(each.grad is None for each in plain.parameters()), "no layer was skipped"
    torch.manual_seed(seed + 100 * cp.group.rank)
    with cp:
        loss = call(**cp.prepare_batch(ids)).loss
    assert_same_share(cp, model, plain, loss, want, seed)
    model.zero_grad()


@on_torch_ranks(2)
def test_rank_0_chooses_the_layers(_rank):
    cp, ids = ContextParallel(LENGTH), torch.randint(3, VOCABULARY, (2, LENGTH))
    for kind in ("opt", "bart", "xglm"):
        model = tiny_model(kind, **SETTINGS)
        check_step(cp, model, model, ids, 0)
        model.gradient_checkpointing_enable()
        check_step(cp, model, model, ids, 1)


@on_torch_ranks(2)
def test_a_compiled_model(_rank):
    cp, ids = ContextParallel(LENGTH), torch.randint(3, VOCABULARY, (2, LENGTH))
    model = tiny_model("opt", **SETTINGS)
    compiled = torch.compile(model, backend="aot_eager")
    for seed in (0, 1):
        check_step(cp, model, compiled, ids, seed)


@on_torch_ranks(2)
def test_a_checkpoint_of_the_whole_model(_rank):
    cp, ids = ContextParallel(LENGTH), torch.randint(3, VOCABULARY, (2, LENGTH))
    with pytest.raises(weft.Error, match="LayerDrop that weft supplies"), cp:
        checkpoint(tiny_model("opt", **SETTINGS), use_reentrant=False, **cp.prepare_batch(ids))
