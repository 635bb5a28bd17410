"""`linear_cross_entropy` and deferred logits, against PyTorch in float64."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from model_types import tiny_model
from peaks import alone, peak_of
from ranks import on_torch_ranks
from torch.testing import assert_close

import weft
from weft.torch import linear_cross_entropy
from weft.torch._loss import deferred, head, tiles

TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float64: 1e-12}


def problem(tokens=(3, 100), features=37, classes=700, dtype=torch.float32):
    hidden, weight = torch.randn(*tokens, features), torch.randn(classes, features) / features**0.5
    labels = torch.randint(classes, tokens).where(torch.rand(tokens) < 0.9, -100)
    return *(
        each.to(dtype).requires_grad_() for each in (hidden, weight, torch.randn(classes))
    ), labels


def reference(hidden, weight, labels, bias=None, softcap=None, scale=1.0, **options):
    logits = scale * F.linear(
        hidden.double(), weight.double(), None if bias is None else bias.double()
    )
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    loss = F.cross_entropy(logits.view(-1, len(weight)), labels.flatten().long(), **options)
    return loss.view(labels.shape) if loss.ndim else loss


def assert_matches(hidden, weight, bias, labels, **options):
    inputs = [each for each in (hidden, weight, bias) if each is not None and each.requires_grad]
    got, want = (
        f(hidden, weight, labels, bias, **options) for f in (linear_cross_entropy, reference)
    )
    factors = torch.randn_like(want)
    for _ in range(2):  # the second pass computes the logits again
        own, wanted = (
            (loss, *torch.autograd.grad(loss, inputs, factors.to(loss), retain_graph=True))
            for loss in (got, want)
        )
        for a, b in zip(own, wanted, strict=True):
            assert (a.double() - b).norm() <= TOLERANCES[hidden.dtype] * b.double().norm()


@pytest.mark.parametrize("kernels", ["weft", "PyTorch"])
@alone
def test_losses_and_gradients(kernels, monkeypatch):
    if kernels == "PyTorch":
        monkeypatch.setattr(tiles, "_in_c", tiles._in_pytorch)
    for dtype, reduction in itertools.product(TOLERANCES, ("mean", "sum", "none")):
        hidden, weight, bias, labels = problem(dtype=dtype)
        assert_matches(hidden, weight, None, labels, reduction=reduction)
        assert_matches(hidden, weight, bias, labels, reduction=reduction, softcap=1.5, scale=0.7)
    hidden, weight, bias, labels = problem()
    assert_matches(hidden, weight.detach(), bias.detach(), labels.int())
    assert_matches(hidden.detach(), weight, bias, labels.clamp(min=5), ignore_index=5)
    assert_matches(hidden[..., ::2], weight.T.contiguous().T[:, ::2], bias, labels)
    assert_matches(hidden[0, 0], weight, bias, labels[0, 0].clamp(min=0))
    assert_matches(300 * hidden.double(), weight.double(), bias.double(), labels)
    ruled_out = bias.detach().index_fill(0, torch.arange(300), -torch.inf)
    assert_matches(hidden, weight, ruled_out, labels.where(labels >= 300, -100))


@alone
def test_without_a_label_the_mean_is_nan_and_the_gradients_are_zeros():
    for tokens in ((0,), (9,)):
        hidden, weight, _, labels = problem(tokens)
        loss = linear_cross_entropy(hidden, weight, labels.fill_(-100))
        loss.backward()
        assert loss.isnan() and not weight.grad.any() and not hidden.grad.any()


@alone
def test_nan_shows_unless_its_token_is_ignored():
    hidden, weight, _, labels = problem((300,))
    hidden.data[7, 3], labels[7] = torch.nan, 0
    losses = linear_cross_entropy(hidden, weight, labels, reduction="none")
    assert losses.isnan().nonzero().tolist() == [[7]]
    labels[7] = -100
    assert linear_cross_entropy(hidden, weight, labels).isfinite()


@alone
def test_autocast_and_compiled_code():
    hidden, weight, bias, labels = problem()
    want = reference(hidden, weight, labels, bias)
    with torch.autocast("cpu"):
        got = linear_cross_entropy(hidden.bfloat16(), weight, labels, bias)
    assert got.dtype == torch.float32 and 1e-7 < abs(got - want) < 1e-2
    compiled = torch.compile(
        lambda h: linear_cross_entropy(h * 1, weight, labels, bias), backend="aot_eager"
    )
    assert_close(compiled(hidden), want.float())


@alone
def test_memory_does_not_grow_with_the_logits():
    def peak(tokens):
        hidden, weight, _, labels = problem((tokens,), 16, 20000)
        return peak_of(lambda: linear_cross_entropy(hidden, weight, labels).backward())

    assert peak(4096) < 1.05 * peak(512) < 512 * 20000 * 4


@alone
def test_bad_arguments():
    hidden, weight, bias, labels = problem((5,), 4, 6)
    for changes, message in [
        ({"labels": torch.tensor([0, 1, 6, 2, 3])}, "a label is 6, but must be from 0 to 5"),
        ({"labels": torch.tensor([0, 1, -1, 2, 3])}, "a label is -1, .* ignore_index -100"),
        ({"labels": labels[1:]}, r"labels are torch.int64 of shape \[4\], but .* \[5\]"),
        ({"labels": labels.float()}, "labels are torch.float32"),
        ({"labels": labels.tolist()}, "labels is a list"),
        ({"weight": weight.T}, r"hidden has shape \[5, 4\] and weight \[4, 6\]"),
        ({"weight": weight.bfloat16()}, "must have one floating-point type"),
        ({"bias": bias[1:]}, r"bias has shape \[5\]"),
        ({"hidden": hidden.to("meta")}, "hidden is on meta"),
        ({"reduction": "avg"}, "reduction is 'avg'"),
        ({"ignore_index": None}, "ignore_index is None"),
        *(
            ({"softcap": each}, f"softcap is {each!r}")
            for each in (0, -1, torch.inf, torch.nan, "2")
        ),
        ({"scale": 0}, "scale is 0"),
    ]:
        with pytest.raises(weft.InvalidArgumentError, match=f"^linear_cross_entropy: .*{message}"):
            linear_cross_entropy(**{"hidden": hidden, "weight": weight, "labels": labels} | changes)


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def changed_in_place(z, y):
    doubled = z * 2
    z.mul_(3)
    return flat_loss(doubled, y) + flat_loss(z, y)


@pytest.mark.parametrize(
    ("loss_of", "is_deferred"),
    [
        (
            lambda z, y: flat_loss(z.float()[..., :-1, :].contiguous(), y[:, 1:], reduction="sum"),
            True,
        ),
        (lambda z, y: flat_loss(torch.tanh(0.5 * z / 3) * 3, y.to(z.device)), True),
        (lambda z, y: flat_loss(z.to(torch.float32).flatten(0, 1).tanh(), y), True),
        (lambda z, y: flat_loss(z[..., :500], y.clamp(max=499)), False),
        (lambda z, y: flat_loss(z + 1, y), False),
        (lambda z, y: flat_loss(z * -1, y), False),
        (lambda z, y: flat_loss(z.tanh().tanh(), y), False),
        (lambda z, y: flat_loss(z, y, label_smoothing=0.1), False),
        (lambda z, y: F.cross_entropy(z.mT, y), False),
        (lambda z, y: flat_loss(z, y) + z.logsumexp(-1).square().mean(), False),
        (changed_in_place, False),
    ],
)
@alone
def test_deferred_logits_give_what_real_ones_do(loss_of, is_deferred):
    *inputs, labels = problem()
    logits = deferred.linear(*inputs)
    got, want = loss_of(logits, labels), loss_of(F.linear(*inputs), labels)
    assert logits.projection.is_computed != is_deferred
    assert_close(*((each, *torch.autograd.grad(each, inputs)) for each in (got, want)))


@alone
def test_deferred_logits_refuse_to_lose_a_gradient():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, z: z + z)

    with pytest.raises(weft.InvalidArgumentError, match="autograd.Function"):
        Doubled.apply(deferred.linear(*problem()[:3]))


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "gemma2", "cohere", "granite", "phi", "mixtral", "bart"]
)
@on_torch_ranks(1)
def test_a_tiled_head_gives_the_models_loss_and_its_logits_on_demand(_rank, kind, monkeypatch):
    monkeypatch.setattr(head, "_LEAST_LOGITS", 0)
    model, projections = tiny_model(kind).eval(), []
    plain, ids = copy.deepcopy(model), torch.randint(3, 90, (2, 30))
    want = plain(input_ids=ids, labels=ids)
    got = head.run_tiled(model, model.forward, (), {"input_ids": ids, "labels": ids}, projections)
    stale = head.run_tiled(model, model.forward, (), {"input_ids": ids, "labels": ids})
    assert got[0] is got.loss and isinstance(got, type(want)) and not projections[0].is_computed
    for each in (got, want):
        (each.loss + each["logits"].square().mean()).backward()
    assert type(got.logits) is torch.Tensor and got[list(got).index("logits")] is got.logits
    assert_close((got.loss, got.get("logits")), (want.loss, want.logits))
    assert_close(
        *([each.grad for each in m.parameters()] for m in (model, plain)), rtol=1e-4, atol=1e-5
    )
    assert type(pickle.loads(pickle.dumps(got))) is type(want)
    torch.optim.AdamW(model.parameters(), fused=True).step()
    with pytest.raises(weft.InvalidArgumentError, match="weight has changed since"):
        stale.logits.sum()
