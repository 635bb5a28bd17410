"""A plan and its profile as JSON. docs/recompute.md gives the format.

Every release reads every earlier version: to change the format, raise VERSION and convert older
documents in `_parse`.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import secrets
import typing
from collections import Counter
from pathlib import Path
from typing import Any, TypeAlias

from torch import nn

from weft.torch._recompute.budget import MOST_BYTES
from weft.torch._recompute.checkpointing import ACTIONS
from weft.torch._recompute.profile import Plan, Profile, describe_parameters

FORMAT = "weft-recompute"
VERSION = 2
# A reader of version 1 would ignore these, and break the budget. Other policies stay version 1.
_NEW_IN_VERSION_2 = {"plan": ("swapped", "swap_to"), "profile": ("tiled",)}

AnyPath: TypeAlias = str | os.PathLike[str]

_KINDS = {
    dict: "an object",
    list: "a list",
    str: "text",
    int: "a whole number from 0 to 2^53",
    float: "a number from 0 to 2^53",
}


def _number(text: str) -> int | float:
    """Tools that rewrite JSON disagree on whether a whole number ends in ".0"."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _checksum(document: dict[str, Any]) -> str:
    content = json.loads(json.dumps([document["plan"], document["profile"]]), parse_float=_number)
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def write(path: AnyPath, plan: Plan, profile: Profile) -> None:
    """All or nothing, so that several ranks may write one path."""
    content = {"plan": dataclasses.asdict(plan), "profile": dataclasses.asdict(profile)}
    version = 2 if plan.swapped or profile.tiled else 1
    for part, names in _NEW_IN_VERSION_2.items() if version == 1 else ():
        content[part] = {key: value for key, value in content[part].items() if key not in names}
    document = {"format": FORMAT, "version": version, "checksum": _checksum(content), **content}
    text = json.dumps(document, indent=1) + "\n"
    if Path(path).exists() and not Path(path).is_file():  # a pipe, say, which must stay one
        Path(path).write_text(text)
        return
    target = Path(path).resolve()
    draft = target.with_name(f".weft-{secrets.token_hex(8)}")
    try:
        draft.write_text(text)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _convert(value: Any, kind: Any, where: str) -> Any:
    """Builds a `kind` as its annotations describe it."""
    if kind == str | None:
        return None if value is None else _convert(value, str, where)
    plain = dict if dataclasses.is_dataclass(kind) else typing.get_origin(kind) or kind
    is_number = plain in (int, float)
    if type(value) not in (plain, int if is_number else plain) or (
        is_number and not 0 <= value <= MOST_BYTES
    ):
        raise ValueError(f"{where} is {json.dumps(value)[:40]}, but must be {_KINDS[plain]}")
    if plain is list:
        return [_convert(each, kind.__args__[0], f"{where}[{i}]") for i, each in enumerate(value)]
    if plain is not dict:
        return value
    if not dataclasses.is_dataclass(kind):
        return {key: _convert(value[key], kind.__args__[1], f"{where}.{key}") for key in value}
    kinds = typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):  # one with a default is newer than the first files
        defaults = {field.default, field.default_factory} - {dataclasses.MISSING}
        if field.name not in value and defaults:
            del kinds[field.name]
    return typing.cast(Any, kind)(**_fields(value, kinds, f"{where}."))


def _fields(value: dict[str, Any], kinds: dict[str, Any], prefix: str) -> dict[str, Any]:
    for name in kinds:
        if name not in value:
            raise ValueError(f"{prefix}{name} is missing")
    return {name: _convert(value[name], kind, prefix + name) for name, kind in kinds.items()}


def _check_profile(profile: Profile) -> None:
    parents: dict[str, str | None] = {}
    in_children: Counter[str | None] = Counter()
    for module in profile.modules:
        if module.name in parents or (module.parent is not None and module.parent not in parents):
            raise ValueError(f"the module {module.name} must appear once, after its parent")
        if unknown := module.costs.keys() - ACTIONS.keys():
            raise ValueError(f"{module.name} has a cost for {min(unknown)}, which is no action")
        parents[module.name] = module.parent
        in_children[module.parent] += module.kept_bytes
    for module in profile.modules:
        if in_children[module.name] > module.kept_bytes:
            raise ValueError(f"{module.name} keeps less than its children")


def _check_plan(plan: Plan, profile: Profile) -> None:
    parents = {module.name: module.parent for module in profile.modules}
    costs = {module.name: module.costs for module in profile.modules}
    for name, action in plan.actions.items():
        if action not in costs.get(name, ()):
            raise ValueError(f"the plan has {action} for {name}, but the profile has no such cost")
        outer = parents[name]
        while outer is not None and outer not in plan.actions:
            outer = parents[outer]
        if outer is not None:
            raise ValueError(f"the plan recomputes {name}, but also {outer} around it")
    if others := [name for name in plan.swapped if parents.get(name, "") is not None]:
        raise ValueError(f"the plan swaps {others[0]}, which is no layer of the profile")
    if plan.swapped and plan.swap_to is None:
        raise ValueError("the plan swaps, but plan.swap_to is null")
    if plan.in_flight < 1:
        raise ValueError(f"plan.in_flight is {plan.in_flight}, but must be at least 1")


def _parse(document: dict[str, Any]) -> tuple[Plan, Profile]:
    plan, profile = _fields(document, {"plan": Plan, "profile": Profile}, "").values()
    _check_profile(profile)
    _check_plan(plan, profile)
    if "checksum" in document and document["checksum"] != _checksum(document):
        raise ValueError("the checksum does not match (if you edited the file, delete that field)")
    return plan, profile


def read(path: AnyPath) -> tuple[Plan, Profile]:
    try:
        document = json.loads(Path(path).read_bytes(), parse_float=_number)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'{path} is no recompute policy: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is not int or not 1 <= version <= VERSION:
        raise ValueError(
            f"{path} has version {json.dumps(version)}, but that must be a whole number, and this "
            f"weft reads up to {VERSION}"
        )
    try:
        return _parse(document)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def check_is_for(model: nn.Module, profile: Profile, source: object) -> None:
    parameters = describe_parameters(model)
    types = {name: type(module).__name__ for name, module in model.named_modules()}
    owners = {name.rpartition(".")[0] for name in profile.changing_buffers} | profile.tiled.keys()
    pairs = [
        *(
            (name, profile.parameters.get(name), parameters.get(name))
            for name in profile.parameters | parameters
        ),
        *((each.name, each.type, types.get(each.name)) for each in profile.modules),
        *((name, "a module", None) for name in sorted(owners - types.keys())),
    ]
    for name, there, here in pairs:
        if there != here:
            raise ValueError(
                f"{source} is for another model: {name} is {there or 'missing'} there, but "
                f"{here or 'missing'} here"
            )
