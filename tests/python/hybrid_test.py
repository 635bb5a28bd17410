"""`cp.gated_delta_rule` and `cp.causal_conv1d`."""

import hybrid
import pytest
import torch
from hybrid import LENGTH, MASKS, check, convolution_inputs, rule_inputs
from ranks import on_torch_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import weft.torch
from weft.torch import ContextParallel
from weft.torch._attention.hybrid import any_device, layout, recurrence
from weft.torch._attention.hybrid.chunked import Inputs

RULE, CONVOLUTION = "gated_delta_rule", "causal_conv1d"
LAYOUTS = "contiguous", "head_tail", "balanced"


def use_the_accelerators_path():
    def recur(plan, inputs, _scale, kernel):
        return any_device.recur(layout.layout_of(plan), kernel, Inputs(*inputs))

    recurrence.recur = recur


@on_torch_ranks(1, 2, 3, 4)
@pytest.mark.parametrize("in_c", [True, False])
def test_the_rule_matches_float64(rank, in_c):
    if not in_c:
        use_the_accelerators_path()
    for name in LAYOUTS:
        for mask in MASKS:
            check(RULE, rule_inputs(LENGTH, 0.02), layout=name, **mask)
        for length in 1, 3:
            check(RULE, rule_inputs(length), layout=name)
    for decay in 0, 1e-7, 3, 40, 1e4:
        inputs = rule_inputs(LENGTH, decay, sizes=(1, 3, 3, 16, 8))
        inputs[3] -= decay / 10 * (decay < 100)
        check(RULE, inputs)
    for dtype in torch.bfloat16, torch.float16:
        check(RULE, rule_inputs(LENGTH, 0.02, dtype), **MASKS[2])
    for scale in 0, -2.0:
        check(RULE, rule_inputs(9), scale=scale)


@on_torch_ranks(2)
@pytest.mark.parametrize("in_c", [True, False])
def test_hard_inputs_to_the_rule(rank, in_c):
    if not in_c:
        use_the_accelerators_path()
    sizes = 1, 2, 1, 16, 8
    inputs = rule_inputs(LENGTH, 0.01, sizes=sizes)
    inputs[3][..., 5::37], inputs[3][..., 100] = -1e6, -torch.inf
    check(RULE, inputs)

    inputs = rule_inputs(LENGTH, 0, sizes=sizes)  # equal keys, and updates that reflect the state
    inputs[1], inputs[4] = inputs[1][:, :, :1].expand_as(inputs[1]), 1 + 0.9 * inputs[4]
    check(RULE, inputs)

    inputs = rule_inputs(1500, 1e-6, sizes=sizes)  # a state that outlasts a run
    inputs[4] *= 0.01
    check(RULE, inputs)


@on_torch_ranks(1, 2, 3, 4)
def test_the_convolution_matches_float64(rank):
    for name in LAYOUTS:
        for mask in MASKS:
            check(CONVOLUTION, convolution_inputs(LENGTH), layout=name, **mask)
        for length, width in (1, 4), (3, 4), (11, 9), (20, 1):
            check(CONVOLUTION, convolution_inputs(length, width)[:2], layout=name)
    for dtype in torch.bfloat16, torch.float16:
        check(CONVOLUTION, convolution_inputs(LENGTH, 4, dtype), **MASKS[2])


@on_torch_ranks(3)
@pytest.mark.parametrize("in_c", [True, False])
def test_a_nan_stays_in_its_document_and_padding_may_hold_one(rank, in_c):
    if not in_c:
        use_the_accelerators_path()
    is_real = (torch.arange(LENGTH) < 140)[None]
    cp = ContextParallel(LENGTH, documents=[60, 90], layout="head_tail").masked(is_real)
    for call, inputs in (
        (cp.gated_delta_rule, rule_inputs(LENGTH, 0.01)),
        (cp.causal_conv1d, convolution_inputs(LENGTH)),
    ):
        results = []
        for _ in range(2):
            own = [cp.shard(each, 2) if each.ndim > 2 else each for each in inputs]
            out = call(own[0].requires_grad_(), *own[1:])
            out.sum().backward()
            results.append([cp.unshard(each, 2)[:, :, 60:] for each in (out.detach(), own[0].grad)])
            for each in filter(lambda each: each.ndim > 2, inputs):
                each[:, :, [3, 59, 145]] = torch.nan
        assert cp.unshard(out.detach(), 2)[:, :, 59].isnan().all()
        assert all(map(torch.equal, *results))


@on_torch_ranks(2)
def test_the_bits_do_not_depend_on_the_threads(rank):
    cp, results = ContextParallel(LENGTH), []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        own = [cp.shard(each, 2).requires_grad_() for each in rule_inputs(LENGTH)]
        out = cp.gated_delta_rule(*own)
        results.append([out, *torch.autograd.grad(out, own, out.detach())])
    assert all(map(torch.equal, *results))


@on_torch_ranks(2, 3)
def test_the_bytes_sent_and_saved_do_not_grow_faster_than_they_must(rank):
    sent, saved = [], []

    def note(tensor):
        saved[-1] += tensor.nbytes
        return tensor

    for length in 4096, 40960:
        cp = ContextParallel(length)
        own = [cp.shard(each, 2) for each in rule_inputs(length, sizes=(1, 4, 2, 16, 16))]
        before = cp.group.counters.bytes_sent
        saved.append(-sum(each.requires_grad_().nbytes for each in own))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda each: each):
            cp.gated_delta_rule(*own).sum().backward()
        sent.append(cp.group.counters.bytes_sent - before)
    assert 0 < sent[0] == sent[1] < 40_000
    assert saved[0] == saved[1]


def assert_all_fail(rank, call, good, changes, pattern):
    """Only rank 1 has the fault."""
    with pytest.raises(weft.Error, match=pattern):
        call(**good | (changes if rank == 1 else {}))


def assert_bad_plans_fail(rank, cp, name, good):
    with pytest.raises(weft.Error, match="has causal=False, but must be causal"):
        getattr(ContextParallel(8, causal=False), name)(**good)
    other = ContextParallel(8, documents=[3, 5], layout="contiguous")
    with pytest.raises(weft.MismatchError, match="documents"):
        getattr(other if rank else cp, name)(**good)


@on_torch_ranks(2)
def test_bad_arguments_to_the_rule_fail_on_every_rank(rank):
    cp, names = ContextParallel(8, layout="contiguous"), ["q", "k", "v", "log_decay", "beta"]
    good = {name: cp.shard(each, 2) for name, each in zip(names, rule_inputs(8), strict=True)}
    q, k, v, log_decay, beta = good.values()
    rising, wide = log_decay.clone(), torch.zeros(2, 2, 4, 513)
    rising[1, 2, 3] = 0.25
    for changes, pattern in [
        ({"log_decay": rising}, "is 0.25 at token 7 of head 2 in row 1, but must be at most 0"),
        ({"q": q[:, :, :3]}, r"q has shape \[2, 2, 3, 24\], but must be \[batch, heads, 4, size\]"),
        ({"k": k[..., :5]}, r"\[2, 2, 4, 5\] and .* may differ only in v's heads"),
        ({"v": v[:, :3]}, "k has 2 heads, but must have a divisor of v's 3"),
        ({"beta": beta[:, :2]}, r"beta has shape \[2, 2, 4\], but must have a number for each"),
        ({"beta": beta.long()}, "beta is torch.int64, but must have a floating-point type"),
        ({"beta": 0.5}, "beta is a float, but must be a tensor"),
        ({"k": k.half()}, "k is torch.float16, but must have the type of q"),
        ({"q": q.double(), "k": k.double(), "v": v.double()}, "must be float32 or a 16-bit"),
        ({"q": wide, "k": wide}, "key_size is 513"),
        ({"scale": torch.nan}, "scale is nan, but must be a finite number"),
        ({"scale": 2.0}, "scale.*2"),
        ({"v": v[..., :7]}, "value_size.*40.*7"),
        ({"q": q.half(), "k": k.half(), "v": v.half()}, "type.*float16"),
    ]:
        assert_all_fail(rank, cp.gated_delta_rule, good, changes, f"gated_delta_rule.*{pattern}")
    assert_bad_plans_fail(rank, cp, RULE, good)
    check(RULE, rule_inputs(8))


@on_torch_ranks(2)
def test_bad_arguments_to_the_convolution_fail_on_every_rank(rank):
    cp, (x, weight, bias) = ContextParallel(8, layout="contiguous"), convolution_inputs(8)
    good = {"x": cp.shard(x, 2), "weight": weight, "bias": bias}
    for changes, pattern in [
        ({"x": x}, r"x has shape \[2, 5, 8\], but must be \[batch, channels, 4\]"),
        ({"weight": weight[:, None]}, r"\[5, 1, 4\], but must be \[channels, width\]"),
        ({"weight": weight[:3]}, r"weight has shape \[3, 4\], but must .* x's 5 channels"),
        ({"weight": weight[:, :0]}, r"weight has shape \[5, 0\]"),
        ({"bias": bias.double()}, "bias is torch.float64, but must have the type of x"),
        ({"weight": weight[:, :3]}, r"rank 0 has \[5, 4\], and rank 1 has \[5, 3\]"),
        ({"bias": None}, "differ in a bias"),
    ]:
        assert_all_fail(rank, cp.causal_conv1d, good, changes, f"causal_conv1d.*{pattern}")
    assert_bad_plans_fail(rank, cp, CONVOLUTION, good)
    check(CONVOLUTION, convolution_inputs(8))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.taps = nn.Linear(6, 26), nn.Parameter(torch.randn(26, 3))

    def forward(self, x, convolve, rule):
        mixed = convolve(self.mix(x).mT, self.taps).mT.unflatten(2, (2, 13)).transpose(1, 2)
        q, k, v, gates = mixed.split([4, 4, 3, 2], 3)
        log_decay, beta = gates.sigmoid().unbind(3)
        out = rule(q, nn.functional.normalize(k, dim=3), v, -log_decay / 9, beta)
        return x + out.transpose(1, 2).flatten(2)


@on_torch_ranks(2)
@pytest.mark.parametrize("how", ["plain", "checkpoint", "reentrant", "compile", "autocast"])
def test_a_layer_in_a_block(rank, how):
    """The batch's mask comes from the block, also for a second run."""
    layer, x, cp = Layer(), torch.randn(2, 40, 6), ContextParallel(40)
    starts = hybrid.origins([13, 27], None, 2, 40)
    references = (
        lambda *args, f=f: f(starts, *args) for f in (hybrid.convolution, hybrid.delta_rule)
    )
    wanted = torch.autograd.grad(layer(x, *references).square().sum(), list(layer.parameters()))

    packed = cp.masked(position_ids=torch.cat([torch.arange(13), torch.arange(27)])[None])
    arguments = cp.shard(x, 1).requires_grad_(), cp.causal_conv1d, cp.gated_delta_rule
    with packed, torch.autocast("cpu", enabled=how == "autocast"):
        if how in ("checkpoint", "reentrant"):
            out = checkpoint(layer, *arguments, use_reentrant=how == "reentrant")
        else:
            out = (torch.compile(layer, backend="aot_eager") if how == "compile" else layer)(
                *arguments
            )
    cp.sum(out.square().sum()).backward()
    cp.reduce_gradients(layer)
    for each, want in zip(layer.parameters(), wanted, strict=True):
        hybrid.assert_near(each.grad, want, 0.05 if how == "autocast" else 1e-4, how)
