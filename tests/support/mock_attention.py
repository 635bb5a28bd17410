"""PyTorch's fused attention kernels, for the mock GPU: flash, memory-efficient and cuDNN.

They follow the CUDA sources in aten/src/ATen/native/{transformers/cuda,cudnn}. What a real kernel
rejects, and what it assumes without a check, both raise here. Results have the real shapes, strides
and padding. They are computed in float64 from the definition, but the weights and their gradients
are rounded to the tensors' type, as for a tensor core. PyTorch's own code decides which may run.
"""

import itertools

import torch
from torch import inf, nan

HALVES = torch.float16, torch.bfloat16
computes = True  # a test of memory alone may turn this off, and then gets zeros
_library = torch.library.Library("aten", "IMPL")
_cudnn_graphs = {}


def _require(condition, rule):
    if not condition:
        raise RuntimeError(f"mock attention kernel: {rule}")


def out_shape(q, v):
    return *q.shape[:-1], v.shape[-1]


def _check_inputs(q, k, v, *others, dtypes, dropout):
    """The last three dimensions are token, head and size."""
    _require(dropout == 0, "the mock has no dropout")
    _require(q.dtype in dtypes, f"no kernel takes {q.dtype}")
    _require(k.shape[:-1] == v.shape[:-1] and k.shape[:-3] == q.shape[:-3], "the shapes differ")
    _require(k.shape[-1] == q.shape[-1] and q.shape[-2] % k.shape[-2] == 0, "the heads differ")
    _require(q.numel() and k.numel(), "a tensor is empty")
    _require(all(each.shape == out_shape(q, v) for each in others), "the shape of out is wrong")
    for tensor in (q, k, v, *others):
        _require(tensor.shape[-1] * q.itemsize % 16 == 0, "a head must be a multiple of 16 bytes")
        _require(tensor.dtype == q.dtype, "the types differ")
        _check_aligned(tensor)


def _check_aligned(tensor):
    *steps, last = tensor.stride()
    _require(last == 1, "the last dimension must be dense")
    is_aligned = all(step * tensor.itemsize % 16 == 0 for step in steps)
    _require(is_aligned and tensor.data_ptr() % 16 == 0, "rows must be aligned to 16 bytes")


def _check_lse(lse, *shape):
    _require(lse.dtype == torch.float32 and lse.shape == shape, f"lse must be float32 {shape}")
    _require(lse.is_contiguous() and lse.data_ptr() % 16 == 0, "lse must be dense and aligned")


def _sequences(q, k, query_starts, key_starts, most_queries, most_keys):
    """Each one's queries and keys, in tensors of [batch, token, head, size]."""
    _require((query_starts is None) == (key_starts is None), "both or neither must have starts")
    if query_starts is None:
        return [(slice(0, q.shape[1]), slice(0, k.shape[1]))]
    _require(len(q) == 1 and len(query_starts) <= 65536, "too many rows or sequences")
    found = []
    for starts, tensor, most in ((query_starts, q, most_queries), (key_starts, k, most_keys)):
        _require(starts.dtype == torch.int32 and starts.is_contiguous(), "starts must be int32")
        _require(starts[0] == 0 and starts[-1] == tensor.shape[1], "tokens would stay unwritten")
        _require(0 < starts.diff().min() <= starts.diff().max() <= most, "a length is out of range")
        found.append([slice(*pair) for pair in itertools.pairwise(starts.tolist())])
    return list(zip(*found, strict=True))


def scores_of(q, k, scale, sees, bias):
    """[batch, head, query, key]. `sees` takes the indices of both, and their numbers."""
    queries, keys = q.shape[1], k.shape[1]
    scores = _wide(q, q) @ _wide(k, q).mT * scale + (0 if bias is None else bias.double())
    seen = sees(torch.arange(queries)[:, None], torch.arange(keys), queries, keys)
    return scores.masked_fill(~torch.as_tensor(seen), -inf)


def _wide(tensor, q):
    return tensor.double().repeat_interleave(q.shape[2] // tensor.shape[2], 2).transpose(1, 2)


def _rounded(tensor, q):
    return tensor.to(q.dtype).double()


def fill_output(q, k, v, out, sequences, scale, sees, blind_lse, bias=None):
    """Fills `out`, and returns the log-sum-exp as [batch, head, query]."""
    scale = q.shape[3] ** -0.5 if scale is None else scale
    lse = torch.zeros(len(q), q.shape[2], q.shape[1])
    out.zero_()
    for queries, keys in sequences if computes else ():
        scores = scores_of(q[:, queries], k[:, keys], scale, sees, bias)
        is_blind = (scores == -inf).all(-1)
        weights = _rounded(scores.softmax(-1).masked_fill(is_blind[..., None], 0), q)
        out[:, queries] = (weights @ _wide(v[:, keys], q)).transpose(1, 2)
        lse[..., queries] = scores.logsumexp(-1).masked_fill(is_blind, blind_lse)
    return lse


def fill_gradients(grad, q, k, v, out, lse, grads, sequences, scale, sees, bias=None):
    """Fills `grads`. Like the real kernels, it believes `out` and `lse`."""
    scale = q.shape[3] ** -0.5 if scale is None else scale
    for each in grads:
        each.zero_()
    for queries, keys in sequences if computes else ():
        scores = scores_of(q[:, queries], k[:, keys], scale, sees, bias)
        weights = (scores - lse[..., queries, None]).exp()
        own_q, own_grad, own_out = (_wide(each[:, queries], q) for each in (q, grad, out))
        of_weights = own_grad @ _wide(v[:, keys], q).mT
        of_scores = weights * (of_weights - (own_grad * own_out).sum(-1, keepdim=True))
        weights, of_scores = _rounded(weights, q), _rounded(of_scores, q) * scale
        grads[0][:, queries] = (of_scores @ _wide(k[:, keys], q)).transpose(1, 2)
        for result, heads in ((grads[1], of_scores.mT @ own_q), (grads[2], weights.mT @ own_grad)):
            result[:, keys] = heads.unflatten(1, (k.shape[2], -1)).sum(2).transpose(1, 2)
    return grads


def _seeds():
    return torch.empty((), dtype=torch.int64), torch.empty((), dtype=torch.int64)


def _transposed(*tensors):
    return [each.transpose(1, 2) for each in tensors]


# ---- Flash


def _flash_mask(causal, most_keys, window_size_left=None, window_size_right=None, **unused):
    """Aligned to the bottom right. `most_keys` stands for "no limit", even where that is one."""
    _require(all(each is None for each in unused.values()), f"the mock lacks one of {[*unused]}")
    left, right = (
        -1 if each is None or each >= most_keys else each
        for each in (window_size_left, 0 if causal else window_size_right)
    )
    if left < 0 and right < 0:
        return lambda *_: True
    left, right = (most_keys if each < 0 else each for each in (left, right))
    return lambda i, j, queries, keys: (
        (j - i - keys + queries).clamp(-left, right) == (j - i - keys + queries)
    )


def _flash_layout(tensors, starts, most_queries, most_keys, dropout):
    q, k = tensors[:2]
    _check_inputs(*tensors, dtypes=HALVES, dropout=dropout)
    _require(q.ndim == (4 if starts[0] is None else 3), "packed tensors have no batch dimension")
    _require(q.shape[-1] <= 256, "heads may have up to 256 elements")
    _require(k.shape == tensors[2].shape, "k and v must have one size")
    if starts[0] is None:
        return tensors, _sequences(q, k, *starts, 0, 0), k.shape[1]
    tensors = [each[None] for each in tensors]
    return tensors, _sequences(*tensors[:2], *starts, most_queries, most_keys), most_keys


def _flash_attention_forward(
    q, k, v, starts_q, starts_k, most_q, most_k, dropout, causal, _debug, scale=None, **window
):
    out = torch.empty_like(q)
    tensors, sequences, most_k = _flash_layout(
        [q, k, v, out], (starts_q, starts_k), most_q, most_k, dropout
    )
    lse = fill_output(*tensors, sequences, scale, _flash_mask(causal, most_k, **window), inf)
    if starts_q is not None:
        is_regrouped = most_q == 1 and q.shape[1] > k.shape[1]
        _require(not is_regrouped, "with one query a sequence, lse has another order")
        lse = lse[0]
    state = torch.empty(2, dtype=torch.uint64)
    return out, lse, state, state.new_empty(()), q.new_empty(0)


def _flash_attention_backward(grad, q, k, v, out, lse, *rest, scale=None, **window):
    *starts, most_q, most_k, dropout, causal, _state, _unused = rest
    grads = [torch.empty_like(each) for each in (q, k, v)]
    tensors = [q, k, v, out.contiguous(), grad.contiguous()]
    _check_lse(lse, *q.shape[:-3], q.shape[-2], q.shape[-3])
    (*inputs, grad), sequences, most_k = _flash_layout(tensors, starts, most_q, most_k, dropout)
    views = grads if starts[0] is None else [each[None] for each in grads]
    fill_gradients(
        grad, *inputs, lse, views, sequences, scale, _flash_mask(causal, most_k, **window)
    )
    return tuple(grads)


def _scaled_dot_product_flash_attention(q, k, v, dropout=0.0, causal=False, _debug=0, scale=None):
    lengths = None, None, q.shape[2], k.shape[2]
    out, lse, *rest = _flash_attention_forward(
        *_transposed(q, k, v), *lengths, dropout, causal, False, scale
    )
    return out.transpose(1, 2), lse, *lengths, *rest


def _scaled_dot_product_flash_attention_backward(grad, q, k, v, out, *rest, scale=None):
    grads = _flash_attention_backward(*_transposed(grad, q, k, v, out), *rest, scale=scale)
    return tuple(_transposed(*grads))


# ---- Memory-efficient


def _efficient_layout(tensors, bias, starts, most_q, most_k, dropout, mask_type, unused):
    q, k = tensors[:2]
    _check_inputs(*tensors, dtypes=(*HALVES, torch.float32), dropout=dropout)
    _require(not any(unused.values()), f"the mock lacks one of {[*unused]}")
    _require(q.ndim == 4 and q.shape[2] == k.shape[2], "q and k must have the same heads")
    if bias is not None:
        _require(starts[0] is None, "packed tensors take no bias")
        _require(bias.dtype == q.dtype, "the bias must have the type of q")
        _require(bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1]), "the bias's shape")
        _check_aligned(bias)
    if starts[0] is None:
        most_q, most_k = q.shape[1], k.shape[1]
    _require(most_q <= q.shape[1] and most_k <= k.shape[1], "a length is out of range")
    sequences = _sequences(q, k, *starts, most_q, most_k)
    if mask_type == 2:  # its offset is unsigned
        lengths = [(b.stop - b.start) - (a.stop - a.start) for a, b in sequences]
        _require(min(lengths) >= 0, "the bottom right needs as many keys as queries")
    sees = [
        lambda *_: True,
        lambda i, j, *_: j <= i,
        lambda i, j, queries, keys: j <= i + keys - queries,
    ][mask_type]
    lse_shape = len(q) * len(sequences), q.shape[2], most_q + -most_q % 32
    return sequences, sees, lse_shape


def _lse_rows(padded, sequences):
    """For each sequence its queries, their part of `padded`, and the padding that is read."""
    for (queries, _), rows in zip(sequences, padded.chunk(len(sequences)), strict=True):
        count = queries.stop - queries.start
        yield queries, rows[..., :count], rows[..., count : count + -count % 32]


def _efficient_attention_forward(q, k, v, bias, *rest, scale=None, **unused):
    starts_q, starts_k, most_q, most_k, dropout, mask_type, *has_lse = rest
    sequences, sees, lse_shape = _efficient_layout(
        [q, k, v], bias, (starts_q, starts_k), most_q, most_k, dropout, mask_type, unused
    )
    out, padded = q.new_empty(out_shape(q, v)), torch.full(lse_shape, nan)
    lse = fill_output(q, k, v, out, sequences, scale, sees, 0, bias)
    for queries, own, padding in _lse_rows(padded, sequences):
        own.copy_(lse[..., queries])
        padding.fill_(inf)
    return out, padded if any(has_lse) else padded[..., :0], *_seeds(), q.shape[1], k.shape[1]


def _efficient_attention_backward(grad, q, k, v, bias, out, *rest, scale=None, **unused):
    *starts, most_q, most_k, padded, dropout, _seed, _offset, mask_type, of_bias = rest
    tensors = [q, k, v, out, grad.contiguous().view(-1).view(grad.shape)]
    sequences, sees, lse_shape = _efficient_layout(
        tensors, bias, starts, most_q, most_k, dropout, mask_type, unused | {"bias": of_bias}
    )
    is_dense = out.shape[1] == 1 or out.stride(1) == out.shape[2] * out.shape[3]
    _require(is_dense, "the tokens of out must be dense")
    _check_lse(padded, *lse_shape)
    rows = list(_lse_rows(padded, sequences))
    _require(all((padding == inf).all() for *_, padding in rows), "lse must be padded with inf")
    lse = torch.cat([own for _, own, _ in rows], -1)
    grads = [each.new_empty(each.shape) for each in (q, k, v)]
    return *fill_gradients(grad, q, k, v, out, lse, grads, sequences, scale, sees, bias), None


def _for_each_head(q, *tensors):
    """The newest releases send grouped heads here too."""
    return [each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in tensors]


def _scaled_dot_product_efficient_attention(
    q, k, v, bias, has_lse, dropout=0.0, causal=False, scale=None
):
    inputs = _transposed(q, *_for_each_head(q, k, v))
    out, *rest, _, _ = _efficient_attention_forward(
        *inputs, bias, None, None, None, None, dropout, int(causal), has_lse, scale=scale
    )
    return out.transpose(1, 2), *rest


def _scaled_dot_product_efficient_attention_backward(
    grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, scale=None
):
    inputs = _transposed(grad, q, *_for_each_head(q, k, v))
    rest = None, None, 0, 0, lse, dropout, seed, offset, int(causal), wanted[3]
    of_q, *of_kv, _ = _efficient_attention_backward(
        *inputs, bias, out.transpose(1, 2), *rest, scale=scale
    )
    of_kv = [each.unflatten(2, (k.shape[1], -1)).sum(3) for each in of_kv]
    return *_transposed(of_q, *of_kv), None


# ---- cuDNN


def _cudnn_layout(tensors, dropout, causal):
    tensors = _transposed(*tensors)
    _check_inputs(*tensors, dtypes=HALVES, dropout=dropout)
    _require(tensors[1].shape[1] > 1, "it needs more than one key")
    sizes = tensors[1].shape[3], tensors[2].shape[3]
    _require(max(sizes) <= 128 or sizes in ((192, 128), (256, 256)), f"no kernel takes {sizes}")
    sees = (lambda i, j, *_: j <= i) if causal else (lambda *_: True)
    return tensors, _sequences(*tensors[:2], None, None, 0, 0), sees


def _steps(tensor):
    return [step for step, count in zip(tensor.stride(), tensor.shape, strict=True) if count > 1]


def _scaled_dot_product_cudnn_attention(
    q, k, v, bias, has_lse, dropout=0.0, causal=False, _debug=False, scale=None
):
    order = sorted(range(4), key=q.stride, reverse=True)
    out = torch.empty_permuted(out_shape(q, v), order, dtype=q.dtype)
    out = torch.empty_like(q) if out.shape == q.shape else out
    tensors, sequences, sees = _cudnn_layout([q, k, v, out], dropout, causal)
    lse = fill_output(*tensors, sequences, scale, sees, -inf, bias)[..., None]
    return out, lse if has_lse else None, None, None, q.shape[2], k.shape[2], *_seeds(), None


def _scaled_dot_product_cudnn_attention_backward(grad, q, k, v, out, lse, *rest, scale=None):
    seed, offset, bias, starts_q, _starts_k, most_q, most_k, dropout, causal = rest
    _require(seed.dtype == offset.dtype == torch.int64, "the seeds must be int64")
    _require(starts_q is None and (most_q, most_k) == (q.shape[2], k.shape[2]), "the lengths")
    _check_lse(lse, *q.shape[:3], 1)
    grad = grad if grad.stride(3) == 1 else torch.empty_like(out).copy_(grad)
    # A graph is found by q, k and v alone, but keeps all the strides of its first call.
    key = q.dtype, causal, bias is None, *((each.shape, each.stride()) for each in (q, k, v))
    steps = _steps(out), _steps(grad)
    _require(_cudnn_graphs.setdefault(key, steps) == steps, "the graph has other strides")
    (*inputs, grad), sequences, sees = _cudnn_layout([q, k, v, out, grad], dropout, causal)
    grads = [torch.empty_like(each) for each in (q, k, v)]
    fill_gradients(grad, *inputs, lse[..., 0], _transposed(*grads), sequences, scale, sees, bias)
    return tuple(grads)


KERNELS = (
    _flash_attention_forward,
    _flash_attention_backward,
    _scaled_dot_product_flash_attention,
    _scaled_dot_product_flash_attention_backward,
    _efficient_attention_forward,
    _efficient_attention_backward,
    _scaled_dot_product_efficient_attention,
    _scaled_dot_product_efficient_attention_backward,
    _scaled_dot_product_cudnn_attention,
    _scaled_dot_product_cudnn_attention_backward,
)


def install():
    """The mock GPU runs an operator's CPU kernel, and these have none of PyTorch's."""
    for kernel in KERNELS:
        _library.impl(kernel.__name__, kernel, "CPU")
