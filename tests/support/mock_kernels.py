"""PyTorch's kernels, for the mock GPU and the simulated NPU.

An operator waits for the current stream, and only for that, and then runs its CPU kernel on the
device's memory. The device may queue it instead. To give a device an operator that has no CPU
kernel, register one for "CPU" with `torch.library`.
"""

import contextlib
import functools
import warnings

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_device = None
_library, _others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")

# These are common to all devices, but reach a kernel or a library without the dispatcher.
_COMPOSITE = ("copy_", "convolution", "convolution_backward")
# These may mix devices. All others take only single numbers from the CPU.
_MIXING = {"copy_", "index", "_index_put_impl_"}
# The host waits for these, to learn a value or a shape.
_BLOCKING = {
    *("equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"),
    "_local_scalar_dense",
}


class Device:
    """A subclass sets `type`, its dispatch `key` and its `module`, and defines the methods."""

    mirrors = "CPU"  # the key whose operators the device has
    # These launch no kernel, and so stay as they are. So do views.
    native = frozenset(
        ("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream")
    ) | {"_efficientzerotensor", "_local_scalar_dense", "_fused_sdp_choice"}

    def check(self, name, args, tensors):
        """Raises if the device's kernel asks more than the CPU's."""
        raise NotImplementedError

    def queue(self, name, device, args, kwargs):
        """May put an operator that returns its first argument on the current stream."""
        raise NotImplementedError

    def finish_current_stream(self, device):
        raise NotImplementedError

    def host_address(self, storage):
        raise NotImplementedError

    def values(self, tensor, may_change):
        """For a block, a CPU tensor that stands for `tensor`."""
        return contextlib.nullcontext(on_host(tensor))


def host_memory(tensor):
    """The tensor's whole storage, as a CPU tensor of its type."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        _device.host_address(storage), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory)


def on_host(tensor, memory=None):
    """A CPU tensor in the same memory. An empty one has none, so that it can be resized."""
    if tensor.numel():
        alias = host_memory(tensor) if memory is None else memory[:]
        alias.set_(alias.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    else:
        alias = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _on_device(values, device):
    tensor = torch.empty_like(values, device=device)
    on_host(tensor).copy_(values)
    return tensor


@contextlib.contextmanager
def _drawing_from(generator):
    """The CPU's generator takes its seed from the device's state, which then advances."""
    with torch.random.fork_rng(devices=[]):
        offset = generator.get_offset()
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        generator.set_offset(offset + 4)
        yield


def _device_of(name, leaves, tensors):
    devices = {each.device for each in tensors if not each.is_cpu or each.ndim}
    devices |= {each for each in leaves if isinstance(each, torch.device)}
    if len(devices) > 1 and (name not in _MIXING or (name != "copy_" and tensors[0].is_cpu)):
        raise RuntimeError(f"{name}: expected all tensors on one device, but found {devices}")
    index = next(each.index for each in devices if each.type == _device.type)
    return torch.device(_device.type, _device.module.current_device() if index is None else index)


def _blocks(name, args):
    if name == "copy_":
        return args[0].device.type != args[1].device.type and not any(args[2:])
    if name == "index":
        return any(each.is_cpu or each.dtype == torch.bool for each in args[1] if each is not None)
    return name in _BLOCKING


def _map(function, value):
    """PyTorch's tree_map leaves a cycle, which would keep the tensors from being freed."""
    if isinstance(value, dict):
        return {name: _map(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_map(function, each) for each in value])
    return function(value)


def _compute(operator, device, args, kwargs, stack):
    originals, is_mutable = {}, operator._schema.is_mutable

    def to_host(value):
        if isinstance(value, Tensor):
            alias = value
            if not value.is_cpu:
                alias = stack.enter_context(_device.values(value, is_mutable))
            originals[id(alias)] = value, alias
            return alias
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return None if isinstance(value, torch.Generator) else value

    def to_device(value):
        if not isinstance(value, Tensor):
            return value
        return originals[id(value)][0] if id(value) in originals else _on_device(value, device)

    # A number that PyTorch had wrapped in a tensor arrives bare, which another overload takes.
    declared = (str(each.type) for each in operator._schema.arguments)
    if any(
        kind == "Tensor" and not torch.is_tensor(each)
        for kind, each in zip(declared, args, strict=False)
    ):
        operator = operator.overloadpacket
    results = operator(*_map(to_host, args), **_map(to_host, kwargs))
    for tensor, alias in originals.values():
        if tensor.shape != alias.shape:
            on_host(tensor.resize_(alias.shape)).copy_(alias.clone())
    return _map(to_device, results)


def _kernel(operator, /, *args, **kwargs):
    name = operator.overloadpacket.__name__
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        contextlib.ExitStack() as stack,
    ):
        leaves = tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        device = _device_of(name, leaves, tensors)
        stack.enter_context(_device.module.device(device))
        _device.check(name, args, tensors)
        if _device.queue(name, device, args, kwargs):
            return args[0]
        if _blocks(name, args):
            _device.module.current_stream().synchronize()  # which set_sync_debug_mode sees
        _device.finish_current_stream(device)
        if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
            given = (each for each in leaves if isinstance(each, torch.Generator))
            default = _device.module.default_generators[device.index]
            stack.enter_context(_drawing_from(next(given, default)))
        return _compute(operator, device, args, kwargs, stack)


def _operators():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = qualified.partition("::")
        name, _, overload = overloaded.partition(".")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, _device.mirrors)
        is_launched = name not in _device.native and (has_kernel or overloaded in _COMPOSITE)
        if namespace == "aten" and is_launched:
            operator = getattr(getattr(aten, name), overload or "default")
            if not operator.is_view:
                yield operator


def install(device):
    global _device
    _device = device
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are replaced
        for operator in _operators():
            _library.impl(operator, functools.partial(_kernel, operator), device.key)
    _others.fallback(_kernel, device.key)  # for the operators of other libraries
