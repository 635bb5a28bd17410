"""All that a call of a forward method finds, so that its second run can find the same.

The second run works on a copy of that state. So it neither sees what has changed since, nor
repeats a side effect on the real objects.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils import _pytree as pytree

import weft
from weft.torch._module_state import RandomState, Walk, holds_values, rebuild
from weft.torch._recompute.environment import Environment, Unobserved, keep_wefts_hooks
from weft.torch._recompute.tensors import StateTensor, is_small, leaf_like


class Invocation(NamedTuple):
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    def inputs(self) -> list[Tensor]:
        """The arguments that autograd saves for the second run. Small constants are state."""
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        with Unobserved():
            tensors = {id(each): each for each in leaves if isinstance(each, Tensor)}
            return [each for each in tensors.values() if each.requires_grad or not is_small(each)]


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and tensors that are plain attributes."""
    for prefix, each in module.named_modules():
        for table in (each._parameters, each._buffers, vars(each)):
            for name, value in table.items():
                if isinstance(value, Tensor):
                    yield f"{prefix}.{name}".lstrip("."), value


class CallState:
    def __init__(
        self, name: str, module: nn.Module, call: Invocation, inputs: list[Tensor], is_trial: bool
    ) -> None:
        self._name, self._module, self.is_trial = name, module, is_trial
        self._environment = Environment()
        walk = Walk(module)
        self._records = [walk.add(each) for each in (*call, *self._environment.parts())]
        self._variables = [variable for variable, _ in walk.variables]
        self._records += [record for _, record in walk.variables]

        indices = {id(each): i for i, each in enumerate(inputs)}
        with Unobserved():
            self._slots = [
                indices[id(each)] if id(each) in indices else StateTensor(each, is_trial)
                for each in walk.tensors
            ]
            self._tensors = [each for each in self._slots if isinstance(each, StateTensor)]
            self._leaves = {id(each.tensor) for each in self._tensors if each.tensor.is_leaf}
            self._inputs_need_grad = [each.requires_grad for each in inputs]
            devices = {each.device for each in (*walk.tensors, *inputs)}
            self._random = RandomState(devices, walk.generators)

    def end_first_run(self) -> None:
        with Unobserved():
            for each in self._tensors:
                each.end_first_run()

    def holds(self, tensor: Tensor) -> bool:
        """Whether a tensor is a weight, a buffer or the like, or a view of one."""
        base = tensor if tensor._base is None else tensor._base
        return isinstance(base, nn.Parameter) or not self._leaves.isdisjoint(
            map(id, (tensor, base))
        )

    def error(self, text: str) -> weft.Error:
        name = f"{self._name or 'the model'} ({type(self._module).__name__})"
        return weft.InvalidArgumentError(f"recomputing {name}: {text}")

    def name_of(self, tensor: Tensor) -> str:
        for name, each in named_tensors(self._module):
            is_dense = holds_values(each) and holds_values(tensor)
            if each is tensor or (is_dense and each.untyped_storage() is tensor.untyped_storage()):
                return f"{self._name}.{name}".lstrip(".")
        return f"a tensor of shape {list(tensor.shape)}"

    def likely_cause(self) -> str:
        """The likely cause of a second run that differs from the first."""
        with Unobserved():
            if lost := [self.name_of(each.tensor) for each in self._tensors if each.is_lost()]:
                return f"{', '.join(lost)} changed in place: change it after the backward pass"
        return (
            "it reads something that has changed and that weft cannot restore, such as a library's "
            "global variable, an iterator or the clock: make that an attribute or an argument"
        )

    @contextmanager
    def restored(self, inputs: Sequence[Tensor]) -> Generator[Invocation]:
        with Unobserved():
            # Hooks that the second run registers on its inputs must not reach the real graph.
            needs = zip(inputs, self._inputs_need_grad, strict=True)
            inputs = [leaf_like(each, each.detach(), needs_grad) for each, needs_grad in needs]
            tensors = [
                inputs[each] if isinstance(each, int) else each.for_second_run()
                for each in self._slots
            ]
            written = [(each, each.present_mark()) for each in self._tensors if each.is_written]
            forward, args, kwargs, *rest = rebuild(self._records, tensors)
        split = len(rest) - len(self._variables)
        with ExitStack() as undo:
            undo.callback(self._check_untouched, written)
            undo.callback(self._random.now().restore)
            self._random.restore()
            for variable, value in zip(self._variables, rest[split:], strict=True):
                undo.callback(variable.set, present := variable.get())
                if variable.name == "__dict__" and isinstance(variable.owner, nn.Module):
                    keep_wefts_hooks(value, present)
                variable.set(value)
            self._environment.enter(rest[:split], undo)
            yield Invocation(forward, args, kwargs)

    def _check_untouched(self, written: list[tuple[StateTensor, object]]) -> None:
        with Unobserved():
            touched = [each.tensor for each, mark in written if each.present_mark() != mark]
        if touched and not self.is_trial:
            raise self.error(
                f"the second run changed {self.name_of(touched[0])} again, since it reaches it by "
                "a way that weft cannot follow: pass `layers` without this module"
            )
