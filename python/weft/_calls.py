"""A group's collectives, sends and receives."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol, TypeAlias

from weft import _core
from weft._arguments import (
    NO_BUFFER,
    Array,
    Buffer,
    count_matrix,
    counts,
    describe,
    integer,
    milliseconds,
    reduction,
    storage_of,
)
from weft._device import GpuStreams, GpuWork, device_of
from weft._errors import InvalidArgumentError
from weft._streams import HOST, Stream, Work

Copy: TypeAlias = Callable[[], object] | None


class Send(NamedTuple):
    data: Array
    peer: int
    tag: int = 0


class Recv(NamedTuple):
    data: Array
    peer: int | None = None  # None: any rank
    tag: int = 0


class Composition(Protocol):
    """A reduction that the vendor lacks, as another one between the framework's kernels."""

    src: Array
    dst: Array
    op: str

    def finish(self, work: Work | None) -> Work | None: ...


def _stream_id(stream: Stream, device: int) -> int:
    if not isinstance(stream, Stream):
        raise InvalidArgumentError(f"stream is {stream!r}, but must be a weft.Stream")
    if stream.device != device:
        raise InvalidArgumentError(
            f"the stream is on {_where(stream.device)}, but the arrays are on {_where(device)}"
        )
    return stream.id


def _where(device: int) -> str:
    return "the host" if device == HOST else f"device {device}"


def _common_device(first: int, second: int) -> int:
    if first != second:
        raise InvalidArgumentError(
            f"the arrays are on {_where(first)} and on {_where(second)}, but must be on one device"
        )
    return first


def _result(handle: _core.Handle | None, async_op: bool, stream: Stream | None) -> Work | None:
    if handle is None:
        return None
    if stream is not None and not async_op:
        stream.wait_for(Work(handle))
        return None
    return Work(handle)


class Calls:
    """The communication of `weft.Group`; the C headers have the full contracts.

    Arrays are contiguous, and count by elements whatever their shape. With `async_op` a call
    returns a Work at once. With `stream` it starts after the work on that stream and, unless
    `async_op`, the stream waits for it instead of the caller. Tensors on a GPU or an NPU come with
    a stream: PyTorch's current one. `timeout`, in seconds, replaces the group's for that call.
    """

    _handle: _core.Handle
    _gpu: GpuStreams
    rank: int
    size: int
    _staging: tuple[Copy, Copy] | None = None
    # Takes `src`, `dst`, `op` and `async_op` of a reduction on a device. weft.torch sets it.
    _compose: ClassVar[Callable[[Calls, Array, Array, str, bool], Composition | None]]

    def _staged(self, copy_in: Copy, copy_out: Copy) -> Calls:
        """The same calls, but each runs between these two copies, in the group's order."""
        calls = Calls()
        calls._handle, calls._gpu = self._handle, self._gpu
        calls.rank, calls.size = self.rank, self.size
        calls._staging = copy_in, copy_out
        return calls

    def refuse(self, operation: str, reason: object) -> NoReturn:
        """Takes part in a collective that this rank cannot make, so that every rank raises."""
        text = str(reason).replace("\0", " ").encode(errors="replace").decode()
        try:
            _core.refuse(self._handle, operation, text)
        except InvalidArgumentError as error:
            raise error from None

    @contextmanager
    def _refusing(self, operation: str) -> Generator[None]:
        """Turns an exception in the block into this rank's refusal."""
        try:
            yield
        except Exception as error:
            self.refuse(operation, error)

    def _stream(self, device: int, p2p: bool) -> Stream:
        self._gpu.prepare(device := integer(device, "device"))
        return self._gpu.own(device, p2p)

    def _current_stream(self, device: int, given: Stream | None) -> Stream | None:
        """Prepares for a call on a device. The call follows the result, unless it has a stream."""
        self._gpu.prepare(device)
        return self._gpu.current(device) if given is None else None

    def _gpu_result(
        self, handle: _core.Handle | None, current: Stream, p2p: bool, arrays: list[Array] | None
    ) -> Work | None:
        """A blocking call keeps no array alive, because the current stream waits for the call."""
        device = self._gpu.device = current.device
        if handle is None:
            return None
        return GpuWork(handle, self._gpu.own(device, p2p), self._gpu, current, arrays)

    def _count_table(self, name: str, table: Any, src: Array, dst: Array, parts: int) -> bytes:
        if name == "all_to_all_v":
            return counts(table[0], "send_counts", self.size, parts) + counts(
                table[1], "recv_counts", self.size, parts
            )
        if name != "all_to_all_vc":
            return counts(table, "counts", self.size, parts)
        if src.ndim == 0 or dst.ndim == 0:
            which = "src" if src.ndim == 0 else "dst"
            raise InvalidArgumentError(f"{which} is a 0-dimensional scalar, but needs a dimension")
        return count_matrix(table, self.size, parts)

    def _collective(
        self,
        name: str,
        src: Array,
        dst: Array,
        async_op: bool,
        stream: Stream | None,
        timeout: float | None,
        op: str = "sum",
        root: int = 0,
        table: Any = None,
    ) -> Work | None:
        try:
            timeout_ms = 0 if timeout is None else milliseconds(timeout)
            root = integer(root, "root")
            reads = name != "broadcast" and (
                name not in ("scatter", "scatter_v") or root == self.rank
            )
            writes = name not in ("reduce", "gather", "gather_v") or root == self.rank
            source = target = NO_BUFFER
            parts = 1
            if reads:
                source, parts = describe(src, "src", False)
            if writes:
                target, parts = describe(dst, "dst", name != "broadcast" or root != self.rank)
            if reads and writes and src.dtype != dst.dtype:
                raise InvalidArgumentError(
                    f"src is {src.dtype} and dst is {dst.dtype}, but their types must match"
                )
            op_code = reduction(op, parts, source[2])
            uneven = name.endswith(("_v", "_vc"))
            packed = self._count_table(name, table, src, dst, parts) if uneven else b""
            device = device_of(dst if writes else src)
            if reads and writes:
                _common_device(device_of(src), device)
            current = None if device == HOST else self._current_stream(device, stream)
            stream_id = current.id if current else None
            if stream is not None:
                stream_id = _stream_id(stream, device)
            composed = None
            if current and "reduce" in name:
                composed = self._compose(src, dst if writes else None, op, async_op)
        except Exception as error:
            self.refuse(name, error)
        if composed:
            src, dst, op = composed.src, composed.dst, composed.op
            work = self._collective(name, src, dst, async_op, None, timeout, op, root, table)
            return composed.finish(work)
        staging = self._staging
        keep = None
        if async_op or stream:
            keep = [src, dst, staging, reads and storage_of(src), writes and storage_of(dst)]
        handle = _core.collective(
            self._handle,
            name,
            source,
            target,
            op_code,
            root,
            packed,
            stream_id,
            keep,
            timeout_ms,
            staging,
        )
        if current:
            return self._gpu_result(handle, current, False, keep)
        return _result(handle, async_op, stream)

    def barrier(self, *, async_op: bool = False, timeout: float | None = None) -> Work | None:
        try:
            timeout_ms = 0 if timeout is None else milliseconds(timeout)
        except InvalidArgumentError as error:
            self.refuse("barrier", error)
        keep = () if async_op else None
        handle = _core.collective(
            self._handle, "barrier", NO_BUFFER, NO_BUFFER, 0, 0, b"", None, keep, timeout_ms
        )
        return _result(handle, async_op, None)

    def broadcast(
        self,
        data: Array,
        root: int = 0,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        return self._collective("broadcast", None, data, async_op, stream, timeout, root=root)

    def all_reduce(
        self,
        src: Array,
        dst: Array = None,
        op: str = "sum",
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        """In place without `dst`. `op`: sum, product, min, max, avg, bit_and, bit_or or bit_xor."""
        return self._collective(
            "all_reduce", src, src if dst is None else dst, async_op, stream, timeout, op
        )

    def reduce(
        self,
        src: Array,
        dst: Array = None,
        op: str = "sum",
        root: int = 0,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        """In place on the root without `dst`."""
        return self._collective(
            "reduce", src, src if dst is None else dst, async_op, stream, timeout, op, root
        )

    def all_gather(
        self,
        src: Array,
        dst: Array,
        counts: Any = None,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        """With `counts`, rank i gives `counts[i]` elements."""
        name = "all_gather" if counts is None else "all_gather_v"
        return self._collective(name, src, dst, async_op, stream, timeout, table=counts)

    def gather(
        self,
        src: Array,
        dst: Array = None,
        root: int = 0,
        counts: Any = None,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        """Only the root needs `dst`. With `counts`, which all pass, rank i gives `counts[i]`."""
        name = "gather" if counts is None else "gather_v"
        return self._collective(name, src, dst, async_op, stream, timeout, root=root, table=counts)

    def scatter(
        self,
        src: Array,
        dst: Array,
        root: int = 0,
        counts: Any = None,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        """Only the root needs `src`. With `counts`, which all pass, rank i gets `counts[i]`."""
        name = "scatter" if counts is None else "scatter_v"
        return self._collective(name, src, dst, async_op, stream, timeout, root=root, table=counts)

    def reduce_scatter(
        self,
        src: Array,
        dst: Array,
        op: str = "sum",
        counts: Any = None,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        """With `counts`, rank i gets `counts[i]` elements."""
        name = "reduce_scatter" if counts is None else "reduce_scatter_v"
        return self._collective(name, src, dst, async_op, stream, timeout, op, table=counts)

    def all_to_all(
        self,
        src: Array,
        dst: Array,
        send_counts: Any = None,
        recv_counts: Any = None,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        """Equal blocks, or with both lists, that many elements to and from each rank."""
        name = "all_to_all" if send_counts is None and recv_counts is None else "all_to_all_v"
        return self._collective(
            name, src, dst, async_op, stream, timeout, table=(send_counts, recv_counts)
        )

    def all_to_all_vc(
        self,
        src: Array,
        dst: Array,
        matrix: Any,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        """Rank i sends `matrix[i][j]` elements to rank j. All pass the same n x n counts."""
        return self._collective("all_to_all_vc", src, dst, async_op, stream, timeout, table=matrix)

    def send(
        self,
        data: Array,
        peer: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        return self.batch_send_recv(
            [Send(data, peer, tag)], async_op=async_op, stream=stream, timeout=timeout
        )

    def recv(
        self,
        data: Array,
        peer: int | None = None,
        tag: int = 0,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        """From any rank without `peer`; then `Work.sender` says which."""
        return self.batch_send_recv(
            [Recv(data, peer, tag)], async_op=async_op, stream=stream, timeout=timeout
        )

    def batch_send_recv(
        self,
        ops: Iterable[Send | Recv],
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        """Starts all of `ops` together, so their order cannot deadlock."""
        timeout_ms = 0 if timeout is None else milliseconds(timeout)
        ops = list(ops)
        described = []
        device = HOST
        for index, op in enumerate(ops):
            try:
                described.append(_describe_transfer(op))
                own = device_of(op.data)
                device = _common_device(device, own) if index else own
            except InvalidArgumentError as error:
                where = (
                    f"batch_send_recv: ops[{index}]" if len(ops) > 1 else type(op).__name__.lower()
                )
                raise InvalidArgumentError(f"{where}: {error}") from None
        staging = self._staging
        keep = [ops, staging, [storage_of(op.data) for op in ops]] if async_op or stream else None
        if device != HOST and (current := self._current_stream(device, stream)):
            handle = _core.transfer(self._handle, described, current.id, keep, timeout_ms, staging)
            return self._gpu_result(handle, current, True, keep)
        stream_id = None if stream is None else _stream_id(stream, device)
        handle = _core.transfer(self._handle, described, stream_id, keep, timeout_ms, staging)
        return _result(handle, async_op, stream)


def _describe_transfer(op: Send | Recv) -> tuple[bool, Buffer, int, int]:
    if not isinstance(op, Send | Recv):
        raise InvalidArgumentError(f"{op!r} is no weft.Send or weft.Recv")
    receives = isinstance(op, Recv)
    peer = _core.ANY_RANK if op.peer is None else integer(op.peer, "peer")
    return receives, describe(op.data, "data", receives)[0], peer, integer(op.tag, "tag")
