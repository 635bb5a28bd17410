"""Putting a policy on a model's modules, and taking it off."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from weft.torch._compat import bound


class Patch:
    """Replaces a module's forward method. Names and hooks stay, and a copy gets its own."""

    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Callable[..., Any] | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or bound(getattr(type(self.module), self.method), self.module)

    def attach(self) -> None:
        self.replaced = vars(self.module).get(self.method)
        vars(self.module)[self.method] = self

    def detach(self) -> None:
        if vars(self.module).get(self.method) is self:
            del vars(self.module)[self.method]
            if self.replaced:
                vars(self.module)[self.method] = self.replaced


class PolicyPatch(Patch):
    """One action on one module. It does nothing where no gradients are recorded."""

    marker: str
    """The module's attribute that holds the patch of this class that is in force."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(module)
        self.name, self.is_in_place = name, False

    def attach(self) -> None:
        if not self.is_in_place:
            super().attach()
        self.is_in_place = True
        vars(self.module)[self.marker] = self

    def detach(self) -> None:
        """If something has wrapped it since, it stays in place and passes calls through."""
        if vars(self.module).get(self.marker) is self:
            del vars(self.module)[self.marker]
            self.is_in_place = vars(self.module).get(self.method) is not self
            super().detach()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or getattr(self.module, self.marker, None) is not self:
            return self.__wrapped__(*args, **kwargs)
        return self.run(self.__wrapped__, args, kwargs)

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


@contextmanager
def attached(patches: Iterable[Patch]) -> Generator[None]:
    """On one module, a later patch lies around an earlier one."""
    patches = list(patches)
    for patch in patches:
        patch.attach()
    try:
        yield
    finally:
        for patch in reversed(patches):
            patch.detach()


def _in_force(model: nn.Module) -> list[PolicyPatch]:
    return [
        value
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, PolicyPatch) and name == value.marker
    ]


@contextmanager
def suspended(model: nn.Module) -> Generator[None]:
    """Takes the policy's actions off the model for the block."""
    patches = [each for each in _in_force(model) if each.method == Patch.method]
    for patch in reversed(patches):
        patch.detach()
    try:
        yield
    finally:
        for patch in patches:
            patch.attach()


@contextmanager
def replacing_policy(model: nn.Module) -> Generator[None]:
    """Takes any earlier policy off the model, and puts it back if the block fails."""
    earlier = _in_force(model)
    for patch in reversed(earlier):
        patch.detach()
    try:
        yield
    except BaseException:
        for patch in earlier:
            patch.attach()
        raise
