"""Padded and packed batches give one process's results, or are refused."""

import copy
import gc
import warnings
import weakref
from functools import partial

import model_types
import pytest
import torch
import torch.nn.functional as F
from attention import reference, visible
from model_types import VOCABULARY, assert_same_share, difference, tiny_model
from ranks import FULL, needs_torch, on_torch_ranks
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils

import weft
from weft.torch import ContextParallel
from weft.torch._attention import scope

LENGTH = 41
SIZES = (1, 2, 3) if FULL else (1, 2)
TOKENS = torch.arange(LENGTH)
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
KINDS = ("llama", "opt", "roberta", "bart", "mixtral", "qwen2_moe", "gpt_oss", "llama4_text")


@pytest.fixture(autouse=True)
def imported():
    model_types.import_types([*KINDS, "mistral", "gemma2", "gpt2", "gpt_neo", "bloom", "mpt"])


def padded(*spans):
    """Each row's real tokens lie from its span's start to before its end. The pad token is 0."""
    mask = torch.tensor([[start <= at < end for at in range(LENGTH)] for start, end in spans])
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.long()}


def packed(*rows):
    positions = torch.stack([torch.cat([torch.arange(each) for each in row]) for row in rows])
    return {"input_ids": torch.randint(3, VOCABULARY, positions.shape), "position_ids": positions}


def default_labels(batch):
    counts = batch["attention_mask"] if "attention_mask" in batch else batch["position_ids"]
    return batch["input_ids"].masked_fill(counts == 0, -100)


def plain_loss(model, batch):
    arguments = {"labels": default_labels(batch)} | batch
    return model_types.whole_loss(model, arguments.pop("input_ids"), **arguments)


def check_step(cp, model, batch):
    plain = copy.deepcopy(model)
    (want := plain_loss(plain, batch)).backward()
    with cp:
        loss = model(**cp.prepare_batch(**batch)).loss
    assert_same_share(cp, model, plain, loss, want)
    model.zero_grad()


@on_torch_ranks(*SIZES)
def test_padding_on_either_side(_rank):
    """The last row has no real token on some ranks."""
    cp = ContextParallel(LENGTH)
    for kind in KINDS if cp.group.size > 1 else KINDS[:2]:
        model = tiny_model(kind, floor_scale=4, attention_chunk_size=9, sliding_window=12)
        check_step(cp, model, padded((0, 41), (13, 41), (0, 30), (4, 7)))


@on_torch_ranks(*SIZES)
def test_packed_rows(_rank):
    cp, batch = ContextParallel(LENGTH), packed([7, 1, 33], [41], [20, 21])
    # Older releases count chunks from the row's start, for which weft refuses packed rows.
    counts_by_document = hasattr(masking_utils, "remap_positions_for_packed_sequence")
    kinds = ["llama", "gpt2", "mixtral", *["llama4_text"] * counts_by_document]
    for kind in kinds if cp.group.size > 1 else kinds[:1]:
        model = tiny_model(kind, floor_scale=4, attention_chunk_size=9, sliding_window=12)
        check_step(cp, model, batch)
    model = tiny_model("llama")
    # One process predicts across documents if the labels say so, and packs only without a mask.
    check_step(cp, model, batch | {"labels": batch["input_ids"]})
    check_step(cp, model, batch | {"attention_mask": torch.ones(3, LENGTH, dtype=torch.long)})
    gaps = TOKENS + 5 * (TOKENS > 10)
    check_step(cp, model, batch | {"position_ids": gaps[None], "labels": batch["input_ids"]})


@on_torch_ranks(2)
def test_positions_beside_padding_and_labels_on_it(_rank):
    cp, batch = ContextParallel(LENGTH), padded((9, 41), (0, 25))
    mask = batch["attention_mask"]
    for kind in ("llama", "opt", "roberta"):
        model = tiny_model(kind)
        check_step(cp, model, batch | {"labels": batch["input_ids"]})
        for positions in (TOKENS[None], (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)):
            check_step(cp, model, batch | {"position_ids": positions})


@on_torch_ranks(2)
def test_padding_within_the_plans_documents(_rank):
    cp, model = ContextParallel(LENGTH, documents=[16, 25]), tiny_model("opt")
    mask = ((TOKENS >= 3) & (TOKENS < 12) | (TOKENS >= 20)).long()[None]
    ids = torch.randint(3, VOCABULARY, (1, LENGTH))
    apart = zip(ids.split([16, 25], 1), mask.split([16, 25], 1), strict=True)
    want = torch.cat([model(*each).logits for each in apart], 1)
    with cp:
        logits = model(**cp.prepare_batch(ids, attention_mask=mask)).logits
    assert_close(cp.unshard(logits, 1)[mask == 1], want[mask == 1], **CLOSE)


@on_torch_ranks(2)
def test_the_mask_follows_from_the_calls_own_arguments(_rank):
    cp, model = ContextParallel(LENGTH), tiny_model("mistral", sliding_window=12)
    batches = [padded((5, 41), (0, 17)), packed([30, 11], [2, 39]), padded((0, 41), (0, 41))]
    prepared = [cp.prepare_batch(**each) for each in batches]
    masks, plans = [], []

    def note(_layer, _args, options):
        masks.append(options["attention_mask"])
        plans.append(scope.current() and scope.current().plan)

    for whole, batch in reversed(list(zip(batches, prepared, strict=True))):
        want = plain_loss(model, whole)
        with cp:
            model(**batch)
        hook = model.model.layers[0].register_forward_pre_hook(note, with_kwargs=True)
        rows = [
            {
                k: v[row, None].clone() if torch.is_tensor(v) and v.ndim else v
                for k, v in batch.items()
            }
            for row in range(2)
        ]
        with cp:
            assert_close(cp.sum(model(**batch).loss), want)
        assert masks[-1] is None
        if "attention_mask" in whole:  # padding that no label needs costs no work
            first, end = plans[-1].intervals(cp.group.rank, 0)
            assert torch.equal((first < end).expand(2, -1), batch["attention_mask"] == 1)
        hook.remove()
        with cp:
            assert_close(cp.sum(sum(model(**each).loss for each in rows)), want)
            logits = model(**{k: cp.shard(v, 1) for k, v in whole.items()}, use_cache=False).logits
        is_real = whole.get("attention_mask", torch.ones(2, LENGTH)) == 1
        want = model(**whole, use_cache=False).logits
        assert_close(cp.unshard(logits, 1)[is_real], want[is_real], **CLOSE)


def checkpoint_twice(function, *args, use_reentrant):
    once = partial(checkpoint, function, use_reentrant=use_reentrant)
    return checkpoint(once, *args, use_reentrant=use_reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@on_torch_ranks(2)
def test_each_pending_backward_pass_keeps_its_mask(_rank, reentrant):
    cp, model = ContextParallel(LENGTH), tiny_model("llama")
    batches = [padded((5, 41), (0, 17)), packed([30, 11]), padded((0, 41)), padded((20, 30))]
    plain, plans = copy.deepcopy(model), weakref.WeakSet()
    (want := sum(plain_loss(plain, each) for each in batches)).backward()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[0]._gradient_checkpointing_func = partial(
        checkpoint_twice, use_reentrant=reentrant
    )
    model.lm_head.register_forward_hook(lambda *_: plans.add(scope.current().plan))
    prepared = [cp.prepare_batch(**each) for each in batches]
    other = cp.masked()

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    with other:
        losses = [model(**each).loss for each in prepared]
        # The block around the calls holds a checkpoint of its own too.
        x = torch.ones(1, 1, len(cp.positions), 4, requires_grad=True)
        checkpoint(attend, x, use_reentrant=reentrant)
        gc.collect()
        losses[1].backward()
    for index in (3, 0, 2):
        losses[index].backward()
    cp.reduce_gradients(model)
    assert difference(model, plain, cp.sum(sum(losses).detach()), want) is None
    assert len(plans - {other._plan}) == 3
    del losses
    gc.collect()
    assert not plans - {other._plan}


RECOMPUTES = needs_torch("2.15", "recomputing an ordered operator in compiled code")


@pytest.mark.parametrize(
    ("backend", "is_checkpointed"),
    [
        ("aot_eager", False),
        pytest.param("aot_eager", True, marks=[pytest.mark.full, RECOMPUTES]),
        pytest.param("inductor", False, marks=pytest.mark.full),
    ],
)
@on_torch_ranks(2)
def test_one_graph_serves_every_batch(_rank, backend, is_checkpointed):
    cp, model = ContextParallel(LENGTH), tiny_model("llama", num_hidden_layers=1)
    batches = [padded((5, 41), (0, 17)), packed([30, 11], [2, 39]), padded((0, 41), (0, 41))]
    plain, counter = copy.deepcopy(model), CompileCounterWithBackend(backend)
    (want := sum(plain_loss(plain, each) for each in batches)).backward()
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        # transformers' layers change a variable outside them.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=False)
    with cp:
        losses = [compiled(**cp.prepare_batch(**each)).loss for each in batches]
    gc.collect()
    sum(losses).backward()
    cp.reduce_gradients(model)
    assert difference(model, plain, cp.sum(sum(losses).detach()), want) is None
    assert counter.frame_count == 1
    shapes = [
        getattr(node.meta.get("example_value"), "shape", ())
        for node in counter.graphs[0].graph.nodes
    ]
    assert not any(shape[-2:] == (len(cp.positions),) * 2 for shape in shapes)


class Attention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal

    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=self.causal)


@pytest.mark.parametrize("causal", [True, False])
@on_torch_ranks(3)
def test_a_mask_for_attention_of_ones_own(_rank, causal):
    cp, documents = ContextParallel(LENGTH, causal=causal), [[20, 21], [41]]
    mask, positions = (
        padded((3, 35), (30, 41))["attention_mask"],
        packed(*documents)["position_ids"],
    )
    whole = torch.randn(2, 2, LENGTH, 8, requires_grad=True)
    seen = (
        visible(LENGTH, causal, documents) & (mask[:, None, None] & mask[:, None, :, None]).bool()
    )
    want = F.scaled_dot_product_attention(whole, whole, whole, seen)
    want.square().sum().backward()
    masked, wrapped = cp.masked(mask, positions), cp.wrap(Attention(causal))
    assert torch.equal(masked.positions, cp.positions)

    def check(attend, block):
        x = cp.shard(whole, 2).detach().requires_grad_()
        with block:
            out = checkpoint(attend, x, use_reentrant=False)
        out.square().sum().backward()
        assert_close((out, x.grad), (cp.shard(want, 2), cp.shard(whole.grad, 2)), **CLOSE)

    check(lambda x: masked.attention(x, x, x), torch.enable_grad())
    check(Attention(causal), masked)
    check(lambda x: cp.attention(x, x, x), masked)
    check(wrapped, cp.masked(mask).masked(position_ids=positions))

    x = cp.shard(whole, 2).detach().requires_grad_()
    out = cp.masked(mask, positions).attention(x, x, x)
    gc.collect()
    assert_close(*torch.autograd.grad(out.square().sum(), x), cp.shard(whole.grad, 2), **CLOSE)

    unmasked = cp.shard(reference(whole, whole, whole, causal), 2)
    assert_close(cp.attention(x, x, x), unmasked)
    cp.prepare_batch(mask, attention_mask=mask)
    for call in (lambda: cp.attention(x, x, x), lambda: wrapped(x)):
        with pytest.raises(weft.Error, match="has prepared a padded or packed batch"):
            call()
    assert_close(cp.masked().attention(x, x, x), unmasked)


@on_torch_ranks(2)
def test_a_model_inside_a_masked_block(_rank):
    """BART would not keep packed documents apart by itself."""
    cp, model, (ids, positions) = (
        ContextParallel(LENGTH),
        tiny_model("bart"),
        packed([30, 11]).values(),
    )
    want = torch.cat([model(each).logits for each in ids.split([30, 11], 1)], 1)
    with cp.masked(TOKENS[None] < 38, positions):
        logits = model(cp.shard(ids, 1)).logits
    assert_close(cp.unshard(logits, 1)[:, :38], want[:, :38], **CLOSE)


@on_torch_ranks(2)
def test_what_cannot_be_one_processes_is_refused(rank):
    cp, model, batch = ContextParallel(LENGTH), tiny_model("llama"), padded((5, 41), (0, 17))
    ids, mask = batch.values()
    holes, positions = mask.index_fill(1, torch.tensor(9), 0), packed([30, 11])["position_ids"]
    for message, arguments in {
        "is 0 at token 9 of row 0, between tokens": {"attention_mask": holes},
        "attention_mask holds 2": {"attention_mask": 2 * mask},
        r"attention_mask has shape \[2, 40\]": {"attention_mask": mask[:, 1:]},
        r"position_ids has shape \[41\]": {"position_ids": TOKENS},
        "have other attention_mask": {"attention_mask": mask.flip(0) if rank else mask},
        "have other position_ids": {"position_ids": positions if rank else None},
    }.items():
        for call in (partial(cp.prepare_batch, ids), cp.masked):
            with pytest.raises(weft.Error, match=message):
                call(**arguments)

    own, own_mask = cp.shard(ids, 1), cp.shard(mask, 1)
    prepared = [cp.prepare_batch(**each) for each in (batch, padded((5, 41), (0, 17)))]
    in_rank_order = torch.arange(own.shape[1])[None] + rank * own.shape[1]
    counted, scaled = own_mask.cumsum(1) - 1, tiny_model("llama")
    scaled.model.register_forward_pre_hook(
        lambda model, _, options: (
            (),
            options
            | {"input_ids": None}
            | {"inputs_embeds": options["attention_mask"][..., None] * torch.ones(64)},
        ),
        with_kwargs=True,
    )
    for message, call in {
        "is 0 at token 9 of row 0": lambda: model(own, cp.shard(holes, 1)),
        "position_ids do not rise": lambda: model(own, own_mask, counted),
        "as if each rank had counted": lambda: model(own, position_ids=in_rank_order),
        "pass use_cache=False": lambda: model(own, position_ids=cp.shard(positions, 1)),
        "BartForCausalLM would not treat each as a row": lambda: tiny_model("bart")(
            **cp.prepare_batch(ids, position_ids=positions)
        ),
        "uses it for more than attention": lambda: scaled(**prepared[0]),
        "differ in the batch": lambda: model(**prepared[rank]),
        "a checkpoint holds all of": lambda: checkpoint(model, **prepared[0], use_reentrant=False),
    }.items():
        with pytest.raises(weft.Error, match=message), cp:
            call()
    check_step(cp, model, batch)


@on_torch_ranks(2)
def test_padding_without_keys_where_one_process_averages_all_tokens(_rank):
    """weft warns exactly if its loss is another."""
    cp, batch = ContextParallel(LENGTH), padded((5, 41), (0, 17))
    ids, real = batch["input_ids"], default_labels(batch)
    after_real = real.masked_fill(TOKENS < 6, -100)

    def with_padding_up_to(token):
        return ids.where((TOKENS >= 17) & (token >= TOKENS), after_real)

    eager = {"attn_implementation": "eager", "sliding_window": 12}
    for kind, settings, last_with_keys in (
        ("gemma2", eager, 27),
        ("llama4_text", eager | {"attention_chunk_size": 10}, 19),
        ("gpt_neo", {"window_size": 12}, 27),
        ("bloom", {}, None),
        ("mpt", {}, None),
    ):
        model = tiny_model(kind, **settings)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".* sees no key")
            check_step(
                cp, model, batch | {"labels": with_padding_up_to((last_with_keys or 40) + 1)}
            )
        for labels in [real, with_padding_up_to(last_with_keys + 2)] if last_with_keys else [real]:
            with pytest.warns(UserWarning, match="first real token the label -100"), cp:
                loss = cp.sum(model(**cp.prepare_batch(**batch, labels=labels)).loss)
            assert not loss.isclose(plain_loss(model, batch | {"labels": labels}), rtol=1e-6), kind


@on_torch_ranks(1, 2)
def test_labels_that_may_be_shifted_already(_rank):
    """Without weft, BART's caller shifts them and Llama's does not."""
    cp, batch = ContextParallel(LENGTH), padded((0, LENGTH), (0, LENGTH))
    batch["labels"] = batch["input_ids"].roll(-1, 1)
    check_step(cp, tiny_model("llama"), batch)
    with pytest.raises(weft.Error, match="leaves it to the caller to shift"), cp:
        tiny_model("bart")(**cp.prepare_batch(**batch))


@on_torch_ranks(3)
def test_fewer_tokens_than_ranks(_rank):
    cp, ids = ContextParallel(2), torch.tensor([[5, 6]])
    with pytest.raises(weft.Error, match=r"length is 2, but .* a token on each of the 3 ranks"), cp:
        tiny_model("llama")(**cp.prepare_batch(ids))
