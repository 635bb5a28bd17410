"""The private format NZ, which stores each matrix [m, n] as tiles [n/16, m/16, 16, 16], padded."""

import math

import mock_kernels
import torch

ND, NZ, TILE = 2, 29, 16

_aten = torch.library.Library("aten", "IMPL")


def tiled_shape(tensor):
    """The shape that the tensor's storage holds in tiles, or None."""
    return getattr(tensor.untyped_storage(), "tiled_shape", None)


def _padded(size):
    return -(-size // TILE) * TILE


def _empty_tiled(like):
    *batch, rows, columns = like.shape
    memory = like.new_zeros(math.prod(batch) * _padded(rows) * _padded(columns))
    memory.untyped_storage().tiled_shape = like.shape
    return memory.resize_(like.shape)


def _tiles(tensor):
    """The whole storage on the host, as [batch, row, tile, column in the tile]."""
    *_, rows, columns = tiled_shape(tensor)
    shape = -1, _padded(columns) // TILE, _padded(rows), TILE
    return mock_kernels.host_memory(tensor).view(shape).transpose(1, 2)


def untile(tensor):
    """A copy of the storage on the host, in the order that the tensor's strides assume."""
    *_, rows, columns = tiled_shape(tensor)
    return _tiles(tensor).flatten(2)[:, :rows, :columns].flatten().clone()


def tile(tensor, values):
    """Stores what `untile` gave."""
    *_, rows, columns = tiled_shape(tensor)
    padding = 0, _padded(columns) - columns, 0, _padded(rows) - rows
    padded = torch.nn.functional.pad(values.view(-1, rows, columns), padding)
    _tiles(tensor).copy_(padded.unflatten(2, (-1, TILE)))


def get_npu_format(tensor):
    assert tensor.is_npu, "only a tensor on an NPU has a format"
    return NZ if tiled_shape(tensor) else ND


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, tensor, wanted):
        assert wanted in (ND, NZ), "the other formats are not simulated"
        result = _empty_tiled(tensor) if wanted == NZ else tensor.new_empty(tensor.shape)
        return result.copy_(tensor)

    @staticmethod
    def backward(_ctx, grad):
        return grad, None


def npu_format_cast(tensor, wanted):
    wanted = wanted if torch.npu.config.allow_internal_format else ND
    return tensor if get_npu_format(tensor) == wanted else _Cast.apply(tensor, wanted)


def _empty_like(tensor, **options):
    """It keeps the format."""
    common = torch._C.DispatchKey.CompositeExplicitAutograd
    result = torch.ops.aten.empty_like.default._op_dk(common, tensor, **options)
    is_tiled = tensor.is_npu and result.is_npu and tiled_shape(tensor) == tensor.shape
    return _empty_tiled(result) if is_tiled else result


def install():
    _aten.impl("empty_like", _empty_like, "PrivateUse1")
