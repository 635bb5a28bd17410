"""The methods that `torch.distributed` calls, each as calls on a weft.Group."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Backend, ReduceOp

import weft
from weft.torch._call import Call, made
from weft.torch._sparse import all_reduce_sparse
from weft.torch._work import TorchWork

NAME = "weft"

OPS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "bit_and",
    ReduceOp.BOR: "bit_or",
    ReduceOp.BXOR: "bit_xor",
}


def _op(opts: Any) -> str:
    op = ReduceOp.SUM if opts is None else opts.reduceOp.op
    if op not in OPS:
        raise ValueError(f"the reduction is {op.name}, which weft does not have")
    return OPS[op]


def _root(opts: Any) -> int:
    return 0 if opts is None else int(opts.rootRank)


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"{len(items)} tensors were given, but a rank passes one")
    return items[0]


def _check_one_type(tensors: Sequence[Tensor]) -> None:
    if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
        raise ValueError(f"the tensors' types are {sorted(map(str, dtypes))}, but must match")


def _elements(tensor: Tensor, splits: Sequence[int], ranks: int, name: str) -> list[int]:
    """Rows for each rank, as elements."""
    rows = tensor.shape[0] if tensor.ndim else 1
    splits = splits or [rows // ranks] * ranks
    if sum(splits) != rows:
        raise ValueError(
            f"the {name} has {rows} rows, but its splits {list(splits)} add up to {sum(splits)}"
        )
    return [split * math.prod(tensor.shape[1:]) for split in splits]


class _Batch:
    """The sends and receives between `start_coalescing` and its end."""

    def __init__(self, group: weft.Group) -> None:
        self.call = Call(group, "batch_send_recv", None)
        self.ops: list[weft.Send | weft.Recv] = []
        self.tensors: list[Tensor] = []


class WeftBackend(Backend):
    def __init__(self, group: weft.Group, timeout: timedelta) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        self._options = Backend.Options(NAME, timeout)
        self._batch: _Batch | None = None

    def _one_each(self, tensors: Sequence[Tensor]) -> list[int]:
        if len(tensors) != self.group.size:
            raise ValueError(
                f"a list has {len(tensors)} tensors, but the group has {self.group.size} ranks"
            )
        return [tensor.numel() for tensor in tensors]

    def _uneven(self, tensors: Sequence[Tensor], own: Tensor) -> list[int] | None:
        """The tensors' sizes, unless they are all the same."""
        sizes = self._one_each(tensors)
        _check_one_type([own, *tensors])
        if sizes[self.group.rank] != own.numel():
            raise ValueError(
                f"this rank's tensor has {own.numel()} elements, but its place in the list has "
                f"{sizes[self.group.rank]}"
            )
        return sizes if len(set(sizes)) > 1 else None

    def _even(self, tensors: Sequence[Tensor], own: Tensor) -> Sequence[Tensor]:
        if sizes := self._uneven(tensors, own):
            raise ValueError(f"the list's tensors have {sizes} elements, but must be of one size")
        return tensors

    def _check_wholes(self, wholes: list[Tensor], blocks: list[Tensor]) -> None:
        for whole, block in zip(wholes, blocks, strict=True):
            if (whole.dtype, whole.numel()) != (block.dtype, block.numel() * self.group.size):
                raise ValueError(
                    f"{whole.numel()} elements of {whole.dtype} are not {self.group.size} blocks "
                    f"of {block.numel()} of {block.dtype}"
                )

    # ---- Collectives. Each is one turn in the group, a coalesced one too, whatever its lists hold:
    # otherwise ranks whose lists differ would fall out of step.

    def barrier(self, opts: Any = None) -> TorchWork:
        """A blocking one first waits for the GPU's collectives, as NCCL's does."""
        if opts is not None and not opts.asyncOp:
            self.group._wait_for_gpu(p2p=False)
        call = Call(self.group, "barrier", opts)
        if opts is None or opts.timeout < timedelta(0):  # unset
            call.start(self.group.barrier)
            return call.work([])
        self.group.set_timeout(opts.timeout.total_seconds())
        try:
            call.start(self.group.barrier)
        finally:
            self.group.set_timeout(self._options._timeout.total_seconds())
        return call.work([])

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier of weft's names the late ranks. This one also does so in Gloo's words."""
        try:
            self.barrier(opts).wait()
        except weft.TimedOutError as error:
            late = re.findall(r"(?:for|,) rank (\d+)", str(error))
            who = f"Ranks {', '.join(late)}" if wait_all_ranks else f"Rank {''.join(late[:1])}"
            raise weft.TimedOutError(
                f"Rank {self.group.rank} timed out in monitoredBarrier. {who} failed to pass "
                f"monitoredBarrier: {error}"
            ) from None

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> TorchWork:
        with Call(self.group, "broadcast", opts) as call:
            stand_in = call.read if _root(opts) == self.group.rank else call.write
            call.start(self.group.broadcast, stand_in(_only(tensors)), _root(opts))
        return call.work(tensors)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> TorchWork:
        if tensors and tensors[0].is_sparse:
            return self.allreduce_sparse(tensors, opts)
        with Call(self.group, "all_reduce", opts) as call:
            call.start(self.group.all_reduce, call.update(_only(tensors)), None, _op(opts))
        return call.work(tensors)

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any = None) -> TorchWork:
        with Call(self.group, "all_reduce", opts) as call:
            if _op(opts) != "sum":
                raise ValueError(f"the reduction is {_op(opts)}, but sparse tensors allow only sum")
            call.start(all_reduce_sparse, self.group, _only(tensors))
        return call.work(tensors)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> TorchWork:
        with Call(self.group, "all_reduce", opts) as call:
            call.start(
                self.group.all_reduce, call.read_all(tensors), call.write_all(tensors), _op(opts)
            )
        return call.work(tensors)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> TorchWork:
        with Call(self.group, "reduce", opts) as call:
            stand_in = call.update if _root(opts) == self.group.rank else call.read
            call.start(self.group.reduce, stand_in(_only(tensors)), None, _op(opts), _root(opts))
        return call.work(tensors)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        with Call(self.group, "all_gather", opts) as call:
            own, parts = _only(inputs), _only(outputs)
            call.start(
                self.group.all_gather,
                call.read(own),
                call.write_all(parts),
                self._uneven(parts, own),
            )
        return call.work(outputs[0] if outputs else [])

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        """`outputs` has a list like `inputs` for each rank."""
        results = [tensor for parts in outputs for tensor in parts]
        with Call(self.group, "all_gather", opts) as call:
            for own, *parts in zip(inputs, *outputs, strict=True):
                self._even(parts, own)
            call.start(self.group.all_gather, call.read_all(inputs), call.write_all(results))
        return call.work(results)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        with Call(self.group, "all_gather", opts) as call:
            call.start(self.group.all_gather, call.read(input), call.write(output))
        return call.work([output])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        if len(outputs) == len(inputs) == 1:
            return self.all_gather_single(outputs[0], inputs[0], opts)
        with Call(self.group, "all_gather", opts) as call:
            self._check_wholes(outputs, inputs)
            call.start(
                self.group.all_gather,
                call.read_all(inputs),
                call.write_all(outputs, self.group.size),
            )
        return call.work(outputs)

    def gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        with Call(self.group, "gather", opts) as call:
            own, is_root = _only(inputs), _root(opts) == self.group.rank
            parts = self._even(_only(outputs), own) if is_root else []
            call.start(
                self.group.gather,
                call.read(own),
                call.write_all(parts) if is_root else None,
                _root(opts),
            )
        return call.work(outputs[0] if outputs else [])

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        with Call(self.group, "gather", opts) as call:
            is_root = _root(opts) == self.group.rank
            call.start(
                self.group.gather,
                call.read(input),
                call.write(output) if is_root else None,
                _root(opts),
            )
        return call.work([output])

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> TorchWork:
        with Call(self.group, "scatter", opts) as call:
            own, is_root = _only(outputs), _root(opts) == self.group.rank
            joined = call.read_all(self._even(_only(inputs), own)) if is_root else None
            call.start(self.group.scatter, joined, call.write(own), _root(opts))
        return call.work(outputs)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> TorchWork:
        with Call(self.group, "reduce_scatter", opts) as call:
            own, parts = _only(outputs), _only(inputs)
            call.start(
                self.group.reduce_scatter,
                call.read_all(parts),
                call.write(own),
                _op(opts),
                self._uneven(parts, own),
            )
        return call.work(outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        with Call(self.group, "reduce_scatter", opts) as call:
            call.start(self.group.reduce_scatter, call.read(input), call.write(output), _op(opts))
        return call.work([output])

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        if len(outputs) == len(inputs) == 1:
            return self.reduce_scatter_single(outputs[0], inputs[0], opts)
        with Call(self.group, "reduce_scatter", opts) as call:
            self._check_wholes(inputs, outputs)
            call.start(
                self.group.reduce_scatter,
                call.read_all(inputs, self.group.size),
                call.write_all(outputs),
                _op(opts),
            )
        return call.work(outputs)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> TorchWork:
        with Call(self.group, "all_to_all", opts) as call:
            sent, received = self._one_each(inputs), self._one_each(outputs)
            _check_one_type([*inputs, *outputs])
            call.start(
                self.group.all_to_all,
                call.read_all(inputs),
                call.write_all(outputs),
                sent,
                received,
            )
        return call.work(outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> TorchWork:
        """Always with counts, because one rank may pass splits where another's are even."""
        with Call(self.group, "all_to_all", opts) as call:
            sent = _elements(input, input_splits, self.group.size, "input")
            received = _elements(output, output_splits, self.group.size, "output")
            src, dst = call.read(input), call.write(output)
            src = src.detach().clone() if src.data_ptr() == dst.data_ptr() else src
            call.start(self.group.all_to_all, src, dst, sent, received)
        return call.work([output])

    # ---- Sends and receives

    def _transfer(
        self, tensors: list[Tensor], kind: type[weft.Send | weft.Recv], peer: Any, tag: int
    ) -> TorchWork | None:
        # An error ends a batch, since PyTorch then never does.
        batch, self._batch = self._batch, None
        coalesced, made.coalesced = made.coalesced, None
        call = batch.call if batch else Call(self.group, kind.__name__.lower(), None)
        op = kind((call.read if kind is weft.Send else call.write)(_only(tensors)), peer, tag)
        if batch is None:
            call.start(self.group.batch_send_recv, [op])
            return call.work(tensors)
        batch.ops.append(op)
        batch.tensors += tensors
        self._batch, made.coalesced = batch, coalesced
        return None

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> TorchWork | None:
        return self._transfer(tensors, weft.Send, peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> TorchWork | None:
        return self._transfer(tensors, weft.Recv, peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> TorchWork | None:
        return self._transfer(tensors, weft.Recv, None, tag)

    @property
    def supports_coalescing(self) -> bool:
        """NCCL needs `batch_isend_irecv` as one batch. On the CPU each transfer goes by itself."""
        return bool(torch.cuda.is_initialized())

    def start_coalescing(self) -> None:
        self._batch, made.coalesced = _Batch(self.group), []

    def end_coalescing(self) -> TorchWork:
        """Its Work is the only one that the caller gets, so it covers any collectives too."""
        batch, self._batch = self._batch or _Batch(self.group), None
        collectives, made.coalesced = made.coalesced or [], None
        for work in collectives:
            work.wait()
        if batch.ops:
            batch.call.start(self.group.batch_send_recv, batch.ops)
        return batch.call.work(batch.tensors)

    # ---- The rest

    # In PyTorch 2.14 the inherited properties call themselves without end.
    supports_splitting = supports_shrinking = supports_reconfigure = supports_window = False

    @property
    def options(self) -> Backend.Options:
        return self._options

    def getBackendName(self) -> str:
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self.group.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        self.group.abort()

    def shutdown(self) -> None:
        self.group.close()
