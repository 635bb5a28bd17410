"""torch_npu's fused attention and grouped product, for the simulated NPU.

They follow op-plugin's pages and sources, and those of CANN's ops-transformer. What a real operator
rejects raises here, and so does what its page says gives wrong results. What it leaves unwritten is
NaN. The kernels are the CPU's, and compute as those of mock_attention.py do.
"""

import functools
import itertools
import os
from types import SimpleNamespace

import mock_attention
import torch
from torch import nan

TYPES = torch.float16, torch.bfloat16, torch.float32
MILLION, SLOTS, MASK_SIDE = 10**6, 8, 2048

_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_WINDOWS = (
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
    "int inner_precise=0"
)
_SEQUENCES = (
    "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, "
    'int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", '
    "Tensor? sink=None"
)


def _optional(kind, names):
    return ", ".join(f"{kind}? {name}=None" for name in names.split())


SCHEMAS = {
    "npu_fusion_attention": (
        "(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
        f"{_MASKS}, float scale=1., {_WINDOWS}, {_SEQUENCES}, Tensor? dropout_mask=None, "
        "int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
    ),
    "npu_fusion_attention_grad": (
        "(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, "
        f"{_MASKS}, {_optional('Tensor', 'softmax_max softmax_sum softmax_in attention_in')}, "
        f"float scale_value=1., {_WINDOWS}, int seed=0, int offset=0, int numels=0, {_SEQUENCES}) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    "npu_grouped_matmul": (
        "(Tensor[] x, Tensor[] weight, *, "
        + _optional(
            "Tensor[]", "bias scale offset antiquant_scale antiquant_offset per_token_scale"
        )
        + ", Tensor? group_list=None, "
        + _optional("Tensor[]", "activation_input activation_quant_scale activation_quant_offset")
        + ", int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, "
        "int[]? tuning_config=None, "
        + _optional("int", "output_dtype x_dtype weight_dtype scale_dtype per_token_scale_dtype")
        + ") -> Tensor[]"
    ),
}
# The arguments that the mock does not model. They must keep their defaults.
_LACKING = {
    *("padding_mask", "prefix", "sink", "keep_prob", "dropout_mask", "act_type"),
    *("antiquant_scale", "antiquant_offset", "per_token_scale", "activation_input"),
    *("activation_quant_scale", "activation_quant_offset", "tuning_config", "output_dtype"),
    *("x_dtype", "weight_dtype", "scale_dtype", "per_token_scale_dtype"),
}


def _require(condition, rule):
    if not condition:
        raise RuntimeError(f"mock NPU operator: {rule}")


def _bound(name, args, kwargs):
    """All arguments by name. The dispatcher leaves out those that have their defaults."""
    declared = torch._C.parse_schema(name + SCHEMAS[name]).arguments
    defaults = {each.name: each.default_value for each in declared}
    values = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    for lacking in _LACKING & values.keys():
        value, default = values[lacking], defaults[lacking]
        _require(
            value is None if default is None else value == default, f"the mock lacks {lacking}"
        )
    return SimpleNamespace(**values)


# ---- Attention


def _by_token(tensor, layout, size):
    """A view as [batch, token, head, size]."""
    _require(tensor.ndim == len(layout), f"{layout} has {len(layout)} dimensions")
    if layout.endswith("H"):
        tensor = tensor.unflatten(2, (-1, size))
    if layout == "TND":
        return tensor[None]
    return tensor.transpose(*{"BNSD": (1, 2), "SBH": (0, 1)}.get(layout, (0, 0)))


@functools.cache
def _triangle():
    return torch.ones(MASK_SIDE, MASK_SIDE, dtype=torch.bool).triu(1)


def _is_triangle(mask):
    """Eight bytes at a time, since every causal call asks."""
    return mask.shape == _triangle().shape and torch.equal(
        *(each.contiguous().view(torch.int64) for each in (mask, _triangle()))
    )


class _Attention:
    """A call of either operator, checked."""

    def __init__(self, call, *others):
        self.call, self.layout = call, call.input_layout.upper()
        _require(self.layout in ("BNSD", "BSND", "BSH", "SBH", "TND"), "an unknown layout")
        _require(call.head_num > 0, "head_num must be positive")
        self.is_packed = self.layout == "TND"
        self.size = call.query.shape[-1] // (call.head_num if "H" in self.layout else 1)
        self.q, self.k, self.v = q, k, v = [
            self.view(each) for each in (call.query, call.key, call.value)
        ]
        _require(q.dtype in TYPES, f"no kernel takes {q.dtype}")
        _require(all(each.dtype == q.dtype for each in (k, v, *others)), "the types differ")
        self.out_shape = mock_attention.out_shape(call.query, call.value)
        if "H" in self.layout:
            _require(k.shape == v.shape, "the mock lacks a value size where heads are joined")
            self.out_shape = call.query.shape
        _require(all(each.shape == self.out_shape for each in others), "the shape of out is wrong")
        _require(q.numel() and k.numel(), "a tensor is empty")
        _require(k.shape[:3] == v.shape[:3] and k.shape[::3] == q.shape[::3], "the shapes differ")
        _require(v.shape[3] <= k.shape[3], "a value may be no larger than a key")
        _require(q.shape[2] == call.head_num, "head_num must be the query's")
        _require(q.shape[2] % k.shape[2] == 0, "the key's heads must divide the query's")
        _require(q.shape[2] <= 256, "there may be up to 256 heads")
        _require(self.size <= 768, "heads may have up to 768 elements")
        # torch_npu's own attention keeps such heads from the operator.
        _require(q.dtype != torch.float32 or self.size % 4 == 0, "float32 heads come in fours")
        _require(max(q.shape[1], k.shape[1]) <= MILLION, "there may be up to a million tokens")
        _require(len(q) <= 2 * MILLION, "there may be up to two million rows")
        layouts = ("", "TND") if self.is_packed else ("",)
        _require(call.softmax_layout in layouts, "softmax_layout is only for TND")
        is_recent = os.environ.get("WEFT_TEST_CANN", "9.0.0") >= "8.3.RC1"
        _require(is_recent or not call.softmax_layout, "softmax_layout needs CANN 8.3.RC1")
        _require(call.sparse_mode in range(5), "the mock lacks that sparse_mode")
        self.sequences, self.bias = self._sequences(), self._bias()
        if (mask := call.atten_mask) is not None:
            _require(mask.dtype in (torch.bool, torch.uint8), "the mask must be bool or uint8")
            self._check_windows()
            self._check_mask(mask)

    def view(self, tensor):
        return _by_token(tensor, self.layout, self.size)

    def _sequences(self):
        ends = self.call.actual_seq_qlen, self.call.actual_seq_kvlen
        if not self.is_packed:
            _require(not any(ends), "only TND has sequences")
            return [(slice(0, self.q.shape[1]), slice(0, self.k.shape[1]))]
        _require(all(ends) and len(ends[0]) == len(ends[1]), "TND needs the ends of its sequences")
        _require(len(ends[0]) <= 1024, "there may be up to 1024 sequences")
        found = [[slice(*pair) for pair in itertools.pairwise([0, *each])] for each in ends]
        for parts, tensor in zip(found, (self.q, self.k), strict=True):
            _require(all(each.start < each.stop for each in parts), "the ends must rise")
            _require(parts[-1].stop == tensor.shape[1], "the last end must be the tokens' number")
        return list(zip(*found, strict=True))

    def _bias(self):
        """The operators add `pse` to the product, and then scale the sum."""
        if (pse := self.call.pse) is None:
            return None
        (batch, queries, heads, _), keys = self.q.shape, self.k.shape[1]
        _require(not self.is_packed, "the mock lacks pse for TND")
        _require(pse.dtype == self.q.dtype, "pse must have the query's type")
        shapes = [(rows, heads, queries, keys) for rows in (1, batch)]
        _require(pse.shape in shapes, "the mock takes pse only as BNSS or 1NSS")
        _require(pse.isfinite().all(), "only atten_mask may hide a key")
        return pse.double() * (
            self.call.scale if "scale" in vars(self.call) else self.call.scale_value
        )

    def lengths(self):
        return [(a.stop - a.start, b.stop - b.start) for a, b in self.sequences]

    def _check_windows(self):
        call = self.call
        if call.sparse_mode in (0, 4):
            _require(call.pre_tockens + call.next_tockens >= 0, "the band is empty")
        if self.is_packed and call.sparse_mode in (3, 4):
            right = call.next_tockens if call.sparse_mode == 4 else 0
            _require(all(q - right <= k for q, k in self.lengths()), "TND allows no hidden row")

    def _check_mask(self, mask):
        call = self.call
        if call.sparse_mode >= 2:
            _require(_is_triangle(mask), "the mask must be 2048 by 2048, true above the diagonal")
            return
        square = tuple(map(max, zip(*self.lengths(), strict=True)))
        rows = (
            [()] if self.is_packed else [(), (1, 1), (len(self.q), 1), (len(self.q), call.head_num)]
        )
        _require(mask.shape in [(*each, *square) for each in rows], "the mask's shape is wrong")
        if call.sparse_mode == 0:
            distance = torch.arange(square[1]) - torch.arange(square[0])[:, None]
            skipped = (distance < -call.pre_tockens) | (distance > call.next_tockens)
            _require(not (skipped & ~mask.bool()).any(), "the windows must agree with the mask")
        may_hide_rows = call.inner_precise == 2 and not self.is_packed
        _require(
            may_hide_rows or not mask.bool().all(-1).any(), "a hidden row needs inner_precise=2"
        )

    def sees(self, i, j, queries, keys):
        call = self.call
        if call.atten_mask is None:
            return True
        if call.sparse_mode < 2:
            return ~call.atten_mask.bool()[..., :queries, :keys]
        distance = j - i - (0 if call.sparse_mode == 2 else keys - queries)
        if call.sparse_mode < 4:
            return distance <= 0
        return (-call.pre_tockens <= distance) & (distance <= call.next_tockens)

    def statistics_shape(self):
        batch, tokens, heads, _ = self.q.shape
        return (tokens, heads, SLOTS) if self.is_packed else (batch, heads, tokens, SLOTS)

    def statistics_order(self):
        """Where each row of a maximum or a sum is, as [batch, head, query].

        By default a packed sequence has its rows by head, although the shape says by token.
        """
        batch, tokens, heads, _ = self.q.shape
        rows = torch.arange(batch * heads * tokens)
        if not self.is_packed:
            return rows.view(batch, heads, tokens)
        # On a 950, torch_npu does not pass the layout on.
        if self.call.softmax_layout and "950" not in os.environ.get("WEFT_TEST_CHIP", ""):
            return rows.view(1, tokens, heads).mT
        parts = rows.split([queries * heads for queries, _ in self.lengths()])
        return torch.cat([each.view(1, heads, -1) for each in parts], 2)


def npu_fusion_attention(call):
    attention = _Attention(call)
    q, k, v, sees, bias = attention.q, attention.k, attention.v, attention.sees, attention.bias
    out = call.query.new_empty(attention.out_shape)
    lse = mock_attention.fill_output(
        q, k, v, attention.view(out), attention.sequences, call.scale, sees, 0, bias
    )
    maxima = torch.zeros_like(lse)
    for queries, keys in attention.sequences if mock_attention.computes else ():
        scores = mock_attention.scores_of(q[:, queries], k[:, keys], call.scale, sees, bias)
        maxima[..., queries] = scores.amax(-1).nan_to_num(nan, neginf=0)
    statistics = [torch.empty(attention.statistics_shape()) for _ in range(2)]
    for result, values in zip(statistics, (maxima, (lse - maxima).exp()), strict=True):
        result.view(-1, SLOTS)[attention.statistics_order()] = values[..., None]
    return out, *statistics, q.new_empty(0), 0, 0, 0


def npu_fusion_attention_grad(call):
    statistics = call.softmax_max, call.softmax_sum
    _require(
        all(each is not None for each in (*statistics, call.attention_in)),
        "it needs the forward pass's results",
    )
    attention = _Attention(call, call.dy, call.attention_in)
    for each in statistics:
        _require(each.dtype == torch.float32, "the maximum and the sum must be float32")
        _require(each.shape == attention.statistics_shape(), "the statistics' shape is wrong")
        # The kernel takes slot j % 8 for key j.
        _require(((each == each[..., :1]) | each.isnan()).all(), "all eight slots must be equal")
    if attention.is_packed:
        _require(attention.size <= 512, "packed heads may have up to 512 elements")
        is_band = call.atten_mask is not None and call.sparse_mode in (0, 4)
        is_diagonal = is_band and call.pre_tockens + call.next_tockens == 0
        _require(not is_diagonal, "a packed band must be wider than one key")
    maxima, sums = (each.reshape(-1, SLOTS)[attention.statistics_order(), 0] for each in statistics)
    grads = [each.new_empty(each.shape) for each in (call.query, call.key, call.value)]
    mock_attention.fill_gradients(
        attention.view(call.dy),
        *(attention.q, attention.k, attention.v, attention.view(call.attention_in)),
        maxima.double() + sums.double().log(),
        [attention.view(each) for each in grads],
        *(attention.sequences, call.scale_value, attention.sees, attention.bias),
    )
    return *grads, None, torch.empty(0)


def _save(ctx, inputs, output):
    ctx.call = call = vars(_bound("npu_fusion_attention", inputs, {}))
    tensors = [call.pop(name) for name in ("query", "key", "value", "atten_mask")]
    ctx.save_for_backward(*tensors, *output[:3])


def _backward(ctx, grad, *_):
    q, k, v, mask, out, maxima, sums = ctx.saved_tensors
    options = {name: value for name, value in ctx.call.items() if name != "dropout_mask"}
    options |= {"softmax_max": maxima, "softmax_sum": sums, "scale_value": options["scale"]}
    del options["scale"]
    grads = torch.ops.npu.npu_fusion_attention_grad(
        q, k, v, grad, atten_mask=mask, attention_in=out, **options
    )
    return *grads[:3], *[None] * (len(ctx.needs_input_grad) - 3)


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options
):
    """torch_npu's own kernel, for the calls that it gives to the fused operator."""
    size, scale = query.shape[-1], options.get("scale")
    if attn_mask is not None or dropout_p or query.ndim != 4 or size % 4:
        return torch.ops.aten.scaled_dot_product_attention.default.decompose(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    return torch.ops.npu.npu_fusion_attention(
        *(query, key, value, query.shape[1], "BNSD"),
        atten_mask=_triangle().to(query.device) if is_causal else None,
        scale=size**-0.5 if scale is None else scale,
        sparse_mode=2 * is_causal,
    )[0]


# ---- The grouped product


def _is_transposed(tensor):
    """The operator tells by the strides alone, and copies a tensor with any others."""
    rows, columns = tensor.shape[-2:]
    return tensor.stride() == (rows * columns, 1, rows)[-tensor.ndim :]


def _group_sizes(call, total, most):
    entries = call.group_list
    _require(entries is not None, "a split needs a group_list")
    _require(entries.dtype == torch.int64 and entries.ndim == 1, "group_list must be int64")
    _require(call.group_list_type in (0, 1), "only int8 takes pairs")
    _require(len(entries) <= most, f"there may be up to {most} groups")
    _require(call.group_list_type == 0 or len(entries) != 1, "one count is too few")
    sizes = entries if call.group_list_type else entries.diff(prepend=entries.new_zeros(1))
    _require(sizes.min() >= 0 and sizes.sum() == total, "the groups must cover x")
    return sizes.tolist()


def _check_operands(call):
    xs, weights, biases = call.x, call.weight, call.bias or []
    _require(xs and weights, "a list is empty")
    _require(call.scale is None and call.offset is None, "the mock lacks quantization")
    _require(call.group_type in (-1, 0, 2), "group_type must be given as -1, 0 or 2")
    _require(max(len(xs), len(weights)) <= 128, "a list may hold up to 128 tensors")
    dtype = xs[0].dtype
    _require(dtype in TYPES, f"no kernel takes {dtype}")
    _require(all(each.dtype == dtype for each in (*xs, *weights)), "the types differ")
    is_single = len(xs) == len(weights) == 1 and call.split_item in (2, 3)
    is_single &= call.group_type == 2 or weights[0].ndim == 3
    _require(dtype != torch.float32 or is_single, "float32 needs single tensors")
    bias_type = torch.float16 if dtype == torch.float16 else torch.float32
    _require(all(each.dtype == bias_type for each in biases), f"the bias must be {bias_type}")
    _require(len(biases) in (0, len(weights)), "each weight needs a bias")
    for bias, weight in zip(biases, weights, strict=False):
        _require(weight.ndim == 2 and bias.shape == weight.shape[1:], "a bias must be [n]")
    for each in (*xs, *weights):
        _require(each.shape[-2 if _is_transposed(each) else -1] < 2**16, "a row is too long")
    is_depth_split = call.group_type == 2
    _require(
        all(_is_transposed(x) == is_depth_split for x in xs), "x is transposed only to split k"
    )
    _require(len(set(map(_is_transposed, weights))) == 1, "all weights are transposed, or none")
    outputs = (0, 1) if call.group_type == -1 else (2, 3)
    _require(call.split_item in outputs, f"split_item must be one of {outputs}")
    return is_single


def _product(x, weight, bias=None):
    _require(weight.ndim == 2 and x.shape[-1] == len(weight), "the shapes differ")
    if not x.shape[-1]:  # the kernel skips the group
        return x.new_full((*x.shape[:-1], weight.shape[1]), nan)
    return (x.double() @ weight.double() + (0 if bias is None else bias.double())).to(x.dtype)


def npu_grouped_matmul(call):
    is_single = _check_operands(call)
    xs, weights = call.x, call.weight
    if call.group_type == 2:
        _require(is_single and not call.bias, "a split of k takes single tensors")
        _require(not _is_transposed(weights[0]), "a split of k takes no transposed weight")
        _require(xs[0].shape[1] == len(weights[0]), "the shapes differ")
        sizes = _group_sizes(call, len(weights[0]), 1024)
        return [torch.stack([*map(_product, xs[0].split(sizes, 1), weights[0].split(sizes))])]
    if call.group_type == -1:
        _require(call.group_list is None, "separate tensors take no group_list")
    else:
        _require(all(x.ndim == 2 for x in xs), "a split takes matrices")
        weights = weights[0].unbind() if is_single else weights
        _require(len({each.shape[-1] for each in weights}) == 1, "one output needs equal n")
        if len(xs) == 1:
            xs = xs[0].split(_group_sizes(call, len(xs[0]), 1024 if is_single else 128))
    _require(len(xs) == len(weights), "each group needs a weight")
    results = list(map(_product, xs, weights, call.bias or itertools.repeat(None)))
    return results if call.group_type == -1 else [torch.cat(results)]


def _kernel(function, /, *args, **kwargs):
    return function(_bound(function.__name__, args, kwargs))


@functools.cache
def define():
    """Defines the operators in torch.ops.npu. They last as long as the library that it returns."""
    library = torch.library.Library("npu", "FRAGMENT")
    for function in (npu_fusion_attention, npu_fusion_attention_grad, npu_grouped_matmul):
        library.define(function.__name__ + SCHEMAS[function.__name__])
        library.impl(function.__name__, functools.partial(_kernel, function), "CPU")
    torch.library.register_autograd(
        "npu::npu_fusion_attention", _backward, setup_context=_save, lib=library
    )
    # The simulation's C++ half passes aten's operator on to this one.
    schema = str(torch.ops.aten.scaled_dot_product_attention.default._schema)
    library.define(schema.replace("aten::", "_"))
    key = "CompositeImplicitAutograd"
    library.impl("_scaled_dot_product_attention", scaled_dot_product_attention, key)
    return library


def install(torch_npu):
    define()
    for name in SCHEMAS:
        setattr(torch_npu, name, getattr(torch.ops.npu, name))
