"""The gated delta rule and the causal convolution in float64, token by token, and their checks."""

import torch
import torch.nn.functional as F

import weft.torch

BOUNDS = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def origins(documents, is_real, batch, length):
    """For each row and token, the first real token of its document, or None for padding."""
    rows = documents if documents and isinstance(documents[0], list) else [documents] * batch
    found = []
    for row, lengths in enumerate(rows):
        found.append([])
        for count in lengths or [length]:
            tokens = range(len(found[row]), len(found[row]) + count)
            real = [each for each in tokens if is_real is None or is_real[row, each]]
            found[row] += [real[0] if each in real else None for each in tokens]
    return found


def delta_rule(starts, q, k, v, log_decay, beta, scale=None):
    q, k = (each.repeat_interleave(v.shape[1] // each.shape[1], 1) for each in (q, k))
    rows = []
    for row, of_row in enumerate(starts):
        outs = []
        tensors = (each[row].unbind(1) for each in (q, k, v, log_decay, beta))
        for token, (start, query, key, value, decay, rate) in enumerate(
            zip(of_row, *tensors, strict=True)
        ):
            if start is None:
                outs.append(torch.zeros_like(value))
                continue
            if start == token:
                state = value.new_zeros(*key.shape, value.shape[1])
            state = decay.exp()[:, None, None] * state
            residual = value - torch.einsum("hkv,hk->hv", state, key)
            state = state + torch.einsum("h,hk,hv->hkv", rate, key, residual)
            outs.append(torch.einsum("hkv,hk->hv", state, query))
        rows.append(torch.stack(outs, 1))
    return torch.stack(rows) * (k.shape[3] ** -0.5 if scale is None else scale)


def convolution(starts, x, weight, bias=None):
    def one(row, token, start):
        if start is None:
            return torch.zeros_like(x[0, :, 0])
        backs = range(min(weight.shape[1], token - start + 1))
        taps = sum(weight[:, -1 - back] * x[row, :, token - back] for back in backs)
        return taps if bias is None else taps + bias

    rows = ([one(row, *each) for each in enumerate(of_row)] for row, of_row in enumerate(starts))
    return torch.stack([torch.stack(each, 1) for each in rows])


def rule_inputs(length, decay=0.1, dtype=torch.float32, sizes=(2, 4, 2, 24, 40)):
    """`sizes` are the batch, the heads, the key heads, and the sizes of a key and a value."""
    batch, heads, key_heads, size, width = sizes
    torch.manual_seed(length)
    q, k = F.normalize(torch.randn(2, batch, key_heads, length, size), dim=4).to(dtype)
    v = torch.randn(batch, length, heads, width).transpose(1, 2).to(dtype)
    return [q, k, v, -decay * torch.rand(batch, heads, length), torch.rand(batch, heads, length)]


def assert_near(got, want, bound, name):
    assert got.shape == want.shape, name
    error = (got.cpu().double() - want).norm()
    assert error <= bound * want.norm() + 1e-25, f"{name} is off by {error / want.norm():.2g}"


def check(name, inputs, place=lambda each: each, is_real=None, scale=None, **plan):
    """A collective. Tensors of 3 or more dimensions have tokens, and the others are weights."""
    batch, _, length = inputs[0].shape[:3]
    cp = weft.torch.ContextParallel(length, **plan)
    cp = cp if is_real is None else cp.masked(is_real)
    options = {} if scale is None else {"scale": scale}
    exact = [each.double().requires_grad_() for each in inputs]
    reference = delta_rule if name == "gated_delta_rule" else convolution
    want = reference(origins(plan.get("documents"), is_real, batch, length), *exact, **options)
    grad = torch.randn(want.shape, generator=torch.Generator().manual_seed(1)).to(inputs[0].dtype)
    want.backward(grad.double())

    own = [cp.shard(each, 2) if each.ndim > 2 else each.clone() for each in inputs]
    own = [place(each).requires_grad_() for each in own]
    out = getattr(cp, name)(*own, **options).mul_(1)
    out.backward(place(cp.shard(grad, 2)))
    bound = BOUNDS[inputs[0].dtype]
    assert out.dtype == inputs[0].dtype
    assert_near(cp.unshard(out.detach(), 2), want.detach(), bound, f"the output with {plan}")
    for index, (each, right) in enumerate(zip(own, exact, strict=True)):
        got = cp.unshard(each.grad, 2) if each.ndim > 2 else cp.sum(each.grad.float())
        assert_near(got, right.grad, bound, f"gradient {index} with {plan}")


LENGTH = 150
DOCUMENTS = [[1, 36, 2, 1, 110], [75, 75]]
IS_REAL = torch.ones(2, LENGTH, dtype=torch.bool)
IS_REAL[0, 40:100] = IS_REAL[1, :3] = IS_REAL[1, 75:] = False
MASKS = [
    {},
    {"documents": DOCUMENTS[0], "window": 2},
    {"documents": DOCUMENTS, "is_real": IS_REAL},
]


def convolution_inputs(length, width=4, dtype=torch.float32):
    torch.manual_seed(length)
    x = torch.randn(2, length, 5).mT
    return [each.to(dtype) for each in (x, torch.randn(5, width), torch.randn(5))]
