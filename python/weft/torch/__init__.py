"""weft for PyTorch: the back end of `torch.distributed`, context-parallel attention, grouped matrix
products, expert parallelism, a tiled loss and adaptive recompute. Importing it registers
the back end."""

from weft.torch._support import check_torch_version

# Before the imports that need a recent PyTorch, so that an old one gets a clear message.
check_torch_version()

from weft.torch._all_to_all import all_to_all, all_to_all_vc
from weft.torch._attention.context_parallel import ContextParallel
from weft.torch._c10d.joining import join
from weft.torch._c10d.lifecycle import Options
from weft.torch._c10d.process_group import register_backend
from weft.torch._composed import compose_reductions
from weft.torch._experts.parallel import ExpertParallel, Route
from weft.torch._groups import alloc, get_coll_stream_id, get_p2p_stream_id, weft_group
from weft.torch._loss.cross_entropy import linear_cross_entropy
from weft.torch._matmul.functions import (
    PackedWeight,
    grouped_matmul,
    grouped_matmul_all_reduce,
    grouped_matmul_reduce_scatter,
    pack_weight,
)
from weft.torch._matmul.row_parallel import fuse_row_parallel
from weft.torch._recompute import RecomputePolicy, auto_recompute, micro_batches_in_flight

__all__ = [
    "ContextParallel",
    "ExpertParallel",
    "Options",
    "PackedWeight",
    "RecomputePolicy",
    "Route",
    "all_to_all",
    "all_to_all_vc",
    "alloc",
    "auto_recompute",
    "fuse_row_parallel",
    "get_coll_stream_id",
    "get_p2p_stream_id",
    "grouped_matmul",
    "grouped_matmul_all_reduce",
    "grouped_matmul_reduce_scatter",
    "join",
    "linear_cross_entropy",
    "micro_batches_in_flight",
    "pack_weight",
    "weft_group",
]

compose_reductions()
register_backend()
