"""The functions that torch_npu puts in place of PyTorch's, and those that it adds.

They serve every back end, and call methods on it that PyTorch's own back ends lack.
"""

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from torch_npu import npu

_gather = dist.gather


def _backend(group):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu"))


def _ended(work, async_op):
    if async_op:
        return work
    work.wait()
    return None


def _is_a2_or_a3():
    return npu.get_device_name().startswith(("Ascend910B", "Ascend910_93"))


def batch_isend_irecv(p2p_op_list):
    first = p2p_op_list[0]
    if not first.tensor.is_npu:
        return [each.op(each.tensor, each.peer, each.group, each.tag) for each in p2p_op_list]
    if _is_a2_or_a3():
        with dist._coalescing_manager(first.group, first.tensor.device, async_ops=True) as manager:
            for each in p2p_op_list:
                each.op(each.tensor, each.peer, each.group, each.tag)
        return manager.works
    columns = zip(*((op.op.__name__, op.tensor, op.group_peer) for op in p2p_op_list), strict=True)
    return [_backend(first.group).batch_isend_irecv(*map(list, columns))]


def gather(tensor, gather_list=None, dst=0, group=None, async_op=False):
    """By default all ranks learn the shapes, and then make an all-gather without options."""
    if not tensor.is_npu:
        return _gather(tensor, gather_list, dst, group, async_op)
    if npu.are_compatible_impl_enabled() and _is_a2_or_a3():
        options = distributed_c10d.GatherOptions()
        options.rootRank = dist.get_group_rank(group or dist.group.WORLD, dst)
        lists = [gather_list] if gather_list else []
        return _ended(_backend(group).gather(lists, [tensor], options), async_op)
    shapes = [each.shape for each in gather_list or ()] or [None] * dist.get_world_size(group)
    dist.broadcast_object_list(shapes, dst, group)
    outputs = gather_list or [tensor.new_empty(shape) for shape in shapes]
    return _ended(_backend(group).allgather([outputs], [tensor]), async_op)


def all_to_all_vc(output, input, send_count_matrix, group=None, async_op=False):
    counts = [int(count) for row in send_count_matrix for count in row]
    return _ended(_backend(group).alltoallvc(output, input, counts), async_op)


def all_gather_into_tensor_uneven(
    output, input, output_split_sizes=None, group=None, async_op=False
):
    work = _backend(group).all_gather_into_tensor_uneven(output, input, output_split_sizes or [])
    return _ended(work, async_op)


def reduce_scatter_tensor_uneven(
    output, input, input_split_sizes=None, op=dist.ReduceOp.SUM, group=None, async_op=False
):
    options = distributed_c10d.ReduceScatterOptions()
    options.reduceOp = op
    splits = input_split_sizes or []
    work = _backend(group).reduce_scatter_tensor_uneven(output, input, splits, options)
    return _ended(work, async_op)


def _create_hccl(*_):
    raise NotImplementedError("torch_npu's own back end is not simulated")


def install():
    dist.Backend.register_backend("hccl", _create_hccl, extended_api=True, devices=["npu"])
    dist.batch_isend_irecv = distributed_c10d.batch_isend_irecv = batch_isend_irecv
    dist.gather = gather
