"""The methods that `torch.distributed` calls, each mapped to calls on a weft.Group."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import weft
from weft._calls import Calls
from weft.torch import _device
from weft.torch._c10d.call import Call
from weft.torch._c10d.dispatch import current
from weft.torch._c10d.lifecycle import BackendLifecycle
from weft.torch._c10d.reduction import Reduction
from weft.torch._c10d.sparse import SparseSum
from weft.torch._c10d.stream_ids import collective_stream_id, p2p_stream_id
from weft.torch._c10d.work import NO_TIMEOUT, TorchWork
from weft.torch._tensors import shared_zeros


def _root_tensor(tensors: Sequence[Tensor], opts: Any) -> Tensor:
    index = 0 if opts is None else opts.rootTensor
    if not 0 <= index < len(tensors):
        raise ValueError(f"rootTensor is {index}, but {len(tensors)} tensors were given")
    return tensors[index]


def _check_alike(tensors: Sequence[Tensor]) -> None:
    """For the several tensors that a rank may pass to broadcast, all-reduce and all-gather."""
    if not tensors:
        raise ValueError("the list of tensors is empty, but must hold one")
    if len(tensors) > 1:
        kinds = [f"{t.dtype} {list(t.shape)} {t.layout} on {t.device}" for t in tensors]
        if len(set(kinds)) > 1:
            raise ValueError(f"the tensors are {kinds}, but must be alike")


def _check_no_list(lists: Sequence[Sequence[Tensor]], root: int) -> None:
    if any(lists):
        raise ValueError(f"a list was given, but only the root, rank {root}, passes one")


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

    def __init__(self) -> None:
        self.fills: list[Callable[[], object]] = []
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.ops: list[weft.Send | weft.Recv] = []
        self.tensors: list[Tensor] = []
        self._received_at: set[int] = set()

    def separate(self, call: Call, output: Tensor) -> Tensor:
        """PyTorch's pipelines receive into one tensor twice. It gets the later message."""
        if output.data_ptr() in self._received_at:
            return call.write_all([output])
        self._received_at.add(output.data_ptr())
        return output


class _Extension:
    """Extra time for each call's timeout, until the first extended call has ended."""

    def __init__(self, time: timedelta) -> None:
        self.time = time
        self.first: Call | None = None

    def has_expired(self) -> bool:
        return self.first is not None and self.first.has_ended()


class WeftBackend(BackendLifecycle):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.calls = 0  # collectives, sends and receives: PyTorch's sequence number
        self.hooks: set[object] = set()  # each must see every call, so none takes a fast path
        self._batch: _Batch | None = None
        self._extensions: list[_Extension] = []

    def has_post_hook(self) -> bool:
        return any(isinstance(hook, tuple) and hook[0] == "post" for hook in self.hooks)

    def _get_sequence_number_for_group(self) -> int:
        return self.calls

    def _enable_collectives_timing(self) -> None:
        """Gloo accepts it too, and likewise gives no durations."""

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        """Lengthens the timeout of the calls from now on, until the first of them has ended."""
        self._extensions.append(extension := _Extension(timeout))
        self.hooks.add(extension)

    def supports_tensor_alloc(self, device: int | torch.device) -> bool:
        """Only for DDP, which passes the CPU's index of -1, and keeps its buckets. FSDP2 passes a
        device, and allocates for each collective, which would cost more than the copy it saves."""
        return isinstance(device, int) and device < 0 and self.group.backend == "shm"

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A collective for the CPU, whose memory the peers then read directly."""
        if device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        return shared_zeros(self.group, size, dtype)

    def _extended(self, timeout: timedelta) -> timedelta:
        self.hooks -= {each for each in self._extensions if each.has_expired()}
        self._extensions = [each for each in self._extensions if each in self.hooks]
        return sum((each.time for each in self._extensions), timeout)

    def _call(self, name: str, opts: Any) -> Call:
        self.calls += 1
        timed = opts
        if dispatch := current.dispatch_in(self.group):
            dispatch.reached, timed = True, dispatch.opts or opts
        timeout = NO_TIMEOUT if timed is None else timed.timeout
        is_own = timeout > NO_TIMEOUT
        timeout = timeout if is_own else self.timeout
        if self._extensions:
            timeout, is_own = self._extended(timeout), True
        call = Call(
            self.group,
            name,
            opts is None or opts.asyncOp,
            Reduction.of(opts) if "reduce" in name else None,
            timeout.total_seconds() if is_own else None,
            dispatch,
        )
        call.reported = self.calls, timeout
        for extension in self._extensions:
            extension.first = extension.first or call
        return call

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

    # ---- Collectives. Each starts with exactly one weft collective, whatever its lists hold.
    # Otherwise ranks whose lists differ would fall out of step.

    def barrier(self, opts: Any = None) -> TorchWork:
        """A blocking barrier first waits for the GPU's collectives, as on NCCL."""
        with self._call("barrier", opts) as call:
            call.start(self._barrier)
        return call.work([])

    def _barrier(self, _calls: Calls, async_op: bool, timeout: float | None) -> weft.Work | None:
        if not async_op:
            self.group._wait_for_gpu(p2p=False)
        return self.group.barrier(async_op=async_op, timeout=timeout)

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        """Every weft barrier names the late ranks. This method adds Gloo's wording."""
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
        with self._call("broadcast", opts) as call:
            _check_alike(tensors)
            own = _root_tensor(tensors, opts)
            data = call.read(own) if _root(opts) == self.group.rank else call.write(own)
            call.copy_to([tensor for tensor in tensors if tensor is not own], data)
            call.start(Calls.broadcast, data, _root(opts))
        return call.work(tensors)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> TorchWork:
        if tensors and tensors[0].is_sparse:
            return self.allreduce_sparse(tensors, opts)
        with self._call("all_reduce", opts) as call:
            _check_alike(tensors)
            if len(tensors) == 1:
                data = call.update(tensors[0])
            else:
                data = call.copy_to(tensors, call.read_reduced(tensors, call.reduction))
            call.start(Calls.all_reduce, data, None, call.reduction.op)
        return call.work(tensors)

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any = None) -> TorchWork:
        with self._call("all_reduce", opts) as call:
            _check_alike(tensors)
            total = SparseSum(tensors, call.reduction)
            call.fill(tensors[0], total.read)
            call.run(total.all_reduce, self.group)
        return call.work(tensors)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> TorchWork:
        with self._call("all_reduce", opts) as call:
            _check_alike(tensors[:1])
            call.compare_each(tensors)
            src, dst = call.read_all(tensors), call.write_all(tensors)
            call.start(Calls.all_reduce, src, dst, call.reduction.op)
        return call.work(tensors)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> TorchWork:
        with self._call("reduce", opts) as call:
            own = _root_tensor([_only(tensors)], opts)
            data = call.update(own) if _root(opts) == self.group.rank else call.read(own)
            call.start(Calls.reduce, data, None, call.reduction.op, _root(opts))
        return call.work(tensors)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        """Each input has a list, and each list gets all inputs of all ranks."""
        with self._call("all_gather", opts) as call:
            _check_alike(inputs)
            if len(outputs) != len(inputs):
                raise ValueError(f"{len(inputs)} inputs were given, but {len(outputs)} lists")
            if len(inputs) == 1:
                sizes = self._uneven(outputs[0], inputs[0])
                src, dst = call.read(inputs[0]), call.write_all(outputs[0])
                call.start(Calls.all_gather, src, dst, sizes)
            else:
                self._all_gather_several(call, outputs, inputs)
        return call.work(outputs[0] if len(outputs) == 1 else outputs)

    def _all_gather_several(
        self, call: Call, outputs: list[list[Tensor]], inputs: list[Tensor]
    ) -> None:
        count = len(inputs) * self.group.size
        for parts in outputs:
            if len(parts) != count:
                raise ValueError(f"a list has {len(parts)} tensors, but the ranks pass {count}")
            _check_alike([inputs[0], *parts])
        src = call.read_all(inputs)
        dst = src.new_empty((count, inputs[0].numel()))
        for row, *copies in zip(dst, *outputs, strict=True):
            call.copy_to(copies, row)
        call.start(Calls.all_gather, src, dst)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        """`outputs` has a list like `inputs` for each rank."""
        results = [tensor for parts in outputs for tensor in parts]
        with self._call("all_gather", opts) as call:
            for own, *parts in zip(inputs, *outputs, strict=True):
                self._even(parts, own)
            call.compare_each(inputs)
            call.start(Calls.all_gather, call.read_all(inputs), call.write_all(results))
        return call.work(results)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        with self._call("all_gather", opts) as call:
            call.start(Calls.all_gather, call.read(input), call.write(output))
        return call.work([output])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        if len(outputs) == len(inputs) == 1:
            return self.all_gather_single(outputs[0], inputs[0], opts)
        with self._call("all_gather", opts) as call:
            self._check_wholes(outputs, inputs)
            call.compare_each(inputs)
            call.start(
                Calls.all_gather,
                call.read_all(inputs),
                call.write_all(outputs, self.group.size),
            )
        return call.work(outputs)

    def gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        with self._call("gather", opts) as call:
            own, is_root = _only(inputs), _root(opts) == self.group.rank
            parts = self._even(_only(outputs), own) if is_root else []
            _check_no_list([] if is_root else outputs, _root(opts))
            call.start(
                Calls.gather,
                call.read(own),
                call.write_all(parts) if is_root else None,
                _root(opts),
            )
        return call.work(outputs[0] if outputs else [])

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        with self._call("gather", opts) as call:
            is_root = _root(opts) == self.group.rank
            call.start(
                Calls.gather,
                call.read(input),
                call.write(output) if is_root else None,
                _root(opts),
            )
        return call.work([output])

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> TorchWork:
        with self._call("scatter", opts) as call:
            own, is_root = _only(outputs), _root(opts) == self.group.rank
            _check_no_list([] if is_root else inputs, _root(opts))
            joined = call.read_all(self._even(_only(inputs), own)) if is_root else None
            call.start(Calls.scatter, joined, call.write(own), _root(opts))
        return call.work(outputs)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> TorchWork:
        with self._call("reduce_scatter", opts) as call:
            own, parts = _only(outputs), _only(inputs)
            call.start(
                Calls.reduce_scatter,
                call.read_all(parts),
                call.write(own),
                call.reduction.op,
                self._uneven(parts, own),
            )
        return call.work(outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        with self._call("reduce_scatter", opts) as call:
            call.start(
                Calls.reduce_scatter, call.read(input), call.write(output), call.reduction.op
            )
        return call.work([output])

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        if len(outputs) == len(inputs) == 1:
            return self.reduce_scatter_single(outputs[0], inputs[0], opts)
        with self._call("reduce_scatter", opts) as call:
            self._check_wholes(inputs, outputs)
            call.compare_each(outputs)
            pairs = [
                (
                    call.read_all([t for t in inputs if t.dtype == dtype], self.group.size),
                    call.write_all([t for t in outputs if t.dtype == dtype]),
                )
                for dtype in dict.fromkeys(tensor.dtype for tensor in inputs)
            ]
            if len(pairs) == 1:
                call.start(Calls.reduce_scatter, *pairs[0], call.reduction.op)
            else:
                call.run(self._reduce_scatter_each, pairs, call.reduction.op)
        return call.work(outputs)

    def _reduce_scatter_each(
        self, first: Calls, pairs: list[tuple[Tensor, Tensor]], op: str, timeout: float | None
    ) -> None:
        """One collective a type. It blocks, since the ranks first compare their number of types."""
        type_counts = torch.empty(self.group.size, dtype=torch.int64, device="cpu")
        first.all_gather(type_counts.new_tensor([len(pairs)]), type_counts, timeout=timeout)
        if (type_counts != len(pairs)).any():
            raise weft.MismatchError(
                f"reduce_scatter: the ranks differ in their number of types: {type_counts.tolist()}"
            )
        for src, dst in pairs:
            self.group.reduce_scatter(src, dst, op, timeout=timeout)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> TorchWork:
        with self._call("all_to_all", opts) as call:
            sent, received = self._one_each(inputs), self._one_each(outputs)
            _check_one_type([*inputs, *outputs])
            call.start(
                Calls.all_to_all,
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
        with self._call("all_to_all", opts) as call:
            sent = _elements(input, input_splits, self.group.size, "input")
            received = _elements(output, output_splits, self.group.size, "output")
            src, dst = call.read(input), call.write(output)
            src = call.copy_of(src) if src.data_ptr() == dst.data_ptr() else src
            call.start(Calls.all_to_all, src, dst, sent, received)
        return call.work([output])

    # ---- Sends and receives

    def _transfer(
        self, tensors: list[Tensor], kind: type[weft.Send | weft.Recv], peer: Any, tag: int
    ) -> TorchWork | None:
        # An error must end the batch, since PyTorch then never calls `end_coalescing`.
        batch, self._batch = self._batch, None
        coalesced, current.coalesced = current.coalesced, None
        call = self._call(kind.__name__.lower(), None)
        data = (call.read if kind is weft.Send else call.write)(_only(tensors))
        if batch is None:
            call.start(Calls.batch_send_recv, [kind(data, peer, tag)])
            return call.work(tensors)
        batch.ops.append(kind(data if kind is weft.Send else batch.separate(call, data), peer, tag))
        batch.fills += call.fills
        batch.copies += call.copies
        batch.tensors += tensors
        self._batch, current.coalesced = batch, coalesced
        return None

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> TorchWork | None:
        return self._transfer(tensors, weft.Send, peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> TorchWork | None:
        return self._transfer(tensors, weft.Recv, peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> TorchWork | None:
        return self._transfer(tensors, weft.Recv, None, tag)

    @property
    def supports_coalescing(self) -> bool:
        """Devices need `batch_isend_irecv` as one batch. On the CPU each transfer goes alone."""
        return bool(_device.module().is_initialized())

    def start_coalescing(self) -> None:
        self._batch, current.coalesced = _Batch(), []

    def drop_batch(self) -> None:
        self._batch, current.coalesced = None, None

    def end_coalescing(self) -> TorchWork:
        """The caller gets only this Work, so it also covers the coalesced collectives."""
        if dispatch := current.dispatch_in(self.group):
            dispatch.reached = True
        call = Call(self.group, "batch_send_recv", dispatch=dispatch)
        batch, self._batch = self._batch or _Batch(), None
        collectives, current.coalesced = current.coalesced or [], None
        for work in collectives:
            work.wait()
        call.fills, call.copies = batch.fills, batch.copies
        if batch.ops:
            call.start(Calls.batch_send_recv, batch.ops)
        return call.work(batch.tensors)

    # ---- What torch_npu asks of every back end for NPUs, beyond PyTorch's methods

    def batch_isend_irecv(
        self, names: list[str], tensors: list[Tensor], peers: list[int]
    ) -> TorchWork:
        kinds: dict[str, type[weft.Send | weft.Recv]] = {"isend": weft.Send, "irecv": weft.Recv}
        if not kinds.keys() >= set(names) or not len(names) == len(tensors) == len(peers):
            raise weft.InvalidArgumentError(
                f"batch_isend_irecv: {names} were given with {len(tensors)} tensors and "
                f"{len(peers)} peers, but each must be isend or irecv, with one of both"
            )
        self.start_coalescing()
        for name, tensor, peer in zip(names, tensors, peers, strict=True):
            self._transfer([tensor], kinds[name], peer, 0)
        return self.end_coalescing()

    def alltoallvc(
        self, output: Tensor, input: Tensor, counts: list[int], opts: Any = None
    ) -> TorchWork:
        """`counts` is the matrix, row after row."""
        with self._call("all_to_all_vc", opts) as call:
            size = self.group.size
            matrix = [counts[start : start + size] for start in range(0, len(counts), size)]
            call.start(Calls.all_to_all_vc, call.read(input), call.update(output), matrix)
        return call.work([output])

    def all_gather_into_tensor_uneven(
        self, output: Tensor, input: Tensor, splits: Sequence[int] = (), opts: Any = None
    ) -> TorchWork:
        with self._call("all_gather", opts) as call:
            counts = _elements(output, splits, self.group.size, "output")
            call.start(Calls.all_gather, call.read(input), call.write(output), counts)
        return call.work([output])

    def reduce_scatter_tensor_uneven(
        self, output: Tensor, input: Tensor, splits: Sequence[int] = (), opts: Any = None
    ) -> TorchWork:
        with self._call("reduce_scatter", opts) as call:
            counts = _elements(input, splits, self.group.size, "input")
            src, dst = call.read(input), call.write(output)
            call.start(Calls.reduce_scatter, src, dst, call.reduction.op, counts)
        return call.work([output])

    def get_coll_stream_id(self, device: torch.device) -> int:
        return collective_stream_id(self.group, device)

    def get_p2p_stream_id(self, device: torch.device, peer: int, is_batched: int = 0) -> int:
        """One stream serves all peers, in batches or not."""
        return p2p_stream_id(self.group, device, peer)

    def get_hccl_comm_name(self, _rank: int, init_comm: bool = True) -> str:
        """torch_npu's fused operators and graph mode would call HCCL themselves, by this name."""
        if not init_comm:  # as its profiler asks
            return ""
        raise weft.InvalidArgumentError(
            "get_hccl_comm_name: weft does not share its communicators, since it could not check "
            'their calls: use a group from new_group(backend="hccl")'
        )


def backend_of(group: dist.ProcessGroup, device: str | None = None) -> WeftBackend | None:
    """The group's back end for that type of device, or for any, if it is weft's."""
    if device is None and isinstance(own := getattr(group, "_backend", None), WeftBackend):
        return own  # asking PyTorch takes longer than a small call
    for each in group._device_types:
        if device in (None, each.type):
            backend = group._get_backend(each)
            backend = getattr(backend, "wrapped_pg", backend)  # at debug level DETAIL
            if isinstance(backend, WeftBackend):
                return backend
    return None
