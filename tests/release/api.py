"""The public API as lines, each of which a program may rely on. Running this records new ones.

The lines are worded so that a compatible change only adds some, and any other loses one.
"""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

from pycparser import CParser, c_ast
from pycparser.c_generator import CGenerator

ROOT = Path(__file__).resolve().parents[2]
RECORD = Path(__file__).with_name("api.txt")
LIMIT = ": a limit of "
STANDARD_TYPES = "bool size_t int32_t int64_t uint32_t uint64_t uint8_t"


class _Anonymiser(c_ast.NodeVisitor):
    def visit_TypeDecl(self, node):
        node.declname = None


def _type_of(declaration):
    """Without the names of parameters, which a C caller cannot rely on."""
    _Anonymiser().visit(declaration)
    return CGenerator().visit(c_ast.Typename(None, [], None, declaration.type)).strip()


def _definition_lines(name, definition):
    if isinstance(definition, c_ast.Enum):
        value = -1
        for each in definition.values.enumerators:
            value = value + 1 if each.value is None else int(CGenerator().visit(each.value), 0)
            yield f"C {name}: {each.name} = {value}"
        return
    fields = definition.decls or []
    yield f"C {name}: a struct"
    for index, field in enumerate(fields):
        yield f"C {name}: field {index} is {field.name}, {_type_of(field)}"
    if fields and fields[0].name != "size":
        yield f"C {name}: has {len(fields)} fields"


def c_lines(headers):
    """`headers` is their text."""
    text = re.sub(r"/\*.*?\*/", "", headers, flags=re.DOTALL)
    for name, value in re.findall(r"^#define (WEFT_\w+) (.+)", text, re.MULTILINE):
        if name.startswith("WEFT_MAX_"):
            number, _, shift = value.strip("() ").partition("<<")
            yield f"C {name}{LIMIT}{int(number) << int(shift or 0)}"
        elif name != "WEFT_API":
            yield f"C {name}: a macro" + ("" if name == "WEFT_VERSION" else f", {value.strip()}")
    text = re.sub(r"^#.*|WEFT_API", "", text, flags=re.MULTILINE)
    # In any order of the headers, a type is then known before its use.
    types = re.findall(
        r"^typedef struct (\w+)|^typedef enum (\w+)|^typedef .*?(\w+)\(", text, re.MULTILINE
    )
    known = "".join(
        f"typedef int {name};" for name in [*STANDARD_TYPES.split(), *map("".join, types)]
    )
    for node in CParser().parse(known + text).ext[known.count(";") :]:
        definition = node.type.type
        if isinstance(definition, c_ast.Enum | c_ast.Struct):
            yield from _definition_lines(node.name, definition)
        else:
            yield f"C {node.name}: {_type_of(node)}"


def function_lines(name, function):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # of the extension, or an exception
        parameters = []
    required = [
        each.name
        for each in parameters
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    yield f"Python {name}: requires ({', '.join(required)})"
    for index, each in enumerate(parameters):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else f"parameter {index}"
        yield f"Python {name}: {place} is {each.replace(annotation=each.empty)}"


def _definition_of(name):
    trees = [ast.parse(path.read_text()) for path in sorted(ROOT.glob("python/weft/**/*.py"))]
    return next(
        node
        for tree in trees
        for node in tree.body
        if isinstance(node, ast.ClassDef) and node.name == name
    )


def _class_lines(name, kind):
    for base in kind.__mro__[1:-1]:
        if issubclass(base, Exception) and not base.__name__.startswith("_"):
            yield f"Python {name}: derives from {base.__name__}"
    if dataclasses.is_dataclass(kind):
        yield from (
            f"Python {name}.{field.name}: an attribute" for field in dataclasses.fields(kind)
        )
    for node in ast.walk(_definition_of(kind.__name__)):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and re.fullmatch(r"self\.[a-z]\w*", ast.unparse(node)):
            yield f"Python {name}.{node.attr}: an attribute"
    own = [vars(base) for base in kind.__mro__ if base.__module__.startswith("weft")]
    for member in {member for members in own for member in members}:
        value = getattr(kind, member, None)
        if member.startswith("_") and member not in ("__init__", "__new__", "__enter__"):
            continue
        if not callable(value):
            yield f"Python {name}.{member}: an attribute"
        # What only weft makes, such as its counters, may gain required fields.
        elif member != "__init__" or kind.__name__ not in (
            "Counters",
            "Work",
            "RecomputePolicy",
            "PackedWeight",
        ):
            yield from function_lines(f"{name}.{member}", value)


def python_lines():
    import weft
    import weft.torch

    for module in (weft, weft.torch):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield f"Python {name}: exists"
            yield from (_class_lines if inspect.isclass(value) else function_lines)(name, value)


def command_lines():
    for command in ("run", "status", "bench", "doctor"):
        program = Path(sys.executable).with_name("weft")
        usage = subprocess.check_output([program, command, "--help"], text=True)
        yield from (
            f"weft {command}: {flag}" for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage)
        )
    for path in (*ROOT.glob("src/**/*.c"), *ROOT.glob("python/**/*.py")):
        yield from (
            f"Variable {name}" for name in re.findall(r'"(WEFT_[A-Z0-9_]+)"', path.read_text())
        )


def current():
    headers = "".join(path.read_text() for path in sorted(ROOT.glob("include/weft/*.h")))
    return {*c_lines(headers), *python_lines(), *command_lines()}


def lost(before, now):
    """The lines of `before` that `now` does not keep. A limit may rise."""
    limits = {
        name: int(value) for name, _, value in (line.partition(LIMIT) for line in now) if value
    }

    def is_kept(line):
        name, _, value = line.partition(LIMIT)
        return limits.get(name, -1) >= int(value) if value else line in now

    return {line for line in before if not is_kept(line)}


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    lines = current()
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines | lost(recorded(), lines))))
