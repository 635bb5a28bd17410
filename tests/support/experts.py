"""A batch for ExpertParallel that every rank can make whole, with one process's results."""

import torch
import torch.distributed as dist

from weft.torch import ExpertParallel


def check_experts(tokens, experts, choices, dtype, used=None, place=lambda tensor: tensor):
    """Rank r has `tokens[r]`. Each expert is a matrix, which changes the width."""
    rank, rng = dist.get_rank(), torch.Generator().manual_seed(experts)
    ids = torch.randint(used or experts, (sum(tokens), choices), generator=rng)
    shapes = (sum(tokens), 20), (sum(tokens), choices), (experts, 20, 7), (sum(tokens), 7)
    *whole, grad = (torch.randn(each, generator=rng).to(dtype).double() for each in shapes)
    x, weights, matrices = (each.requires_grad_() for each in whole)
    want = torch.einsum("ti,tk,tkio->to", x, weights, matrices[ids])
    want.backward(grad)

    ep = ExpertParallel(experts)
    own = slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))
    parts = own, own, slice(ep.local_experts.start, ep.local_experts.stop)
    inputs = [place(each[part].detach().to(dtype)) for each, part in zip(whole, parts, strict=True)]
    for each in inputs:  # a rank's empty tensors are often plain ones
        each.requires_grad_(len(each) > 0 or not any(tokens))
    rows, counts, route = ep.dispatch(inputs[0], place(ids[own]))
    order = ids.flatten().argsort(stable=True)
    order = order[
        torch.isin(ids.flatten()[order], torch.tensor(ep.local_experts, dtype=torch.long))
    ]
    assert rows.cpu().equal(x[order // choices].to(dtype)) and counts.dtype == torch.int64
    assert counts.tolist() == [int((ids == each).sum()) for each in ep.local_experts]

    results = [
        each @ inputs[2][i] for i, each in enumerate(rows.split(counts.tolist())) if len(each)
    ]
    out = ep.combine(torch.cat(results) if results else rows.new_empty(0, 7), route, inputs[1])
    out.backward(place(grad[own].to(dtype)))
    pairs = [(out, want[own])]
    for got, right, part in zip(inputs, whole, parts, strict=True):
        pairs.append((torch.zeros_like(got) if got.grad is None else got.grad, right.grad[part]))
    for got, right in pairs:
        assert (got.dtype, got.shape, got.device) == (dtype, right.shape, rows.device)
        assert (got.cpu().double() - right).norm() <= 4 * torch.finfo(dtype).eps * right.norm()
