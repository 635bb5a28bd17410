"""Which of the package's modules may import which, read from their source."""

import ast
import graphlib
import re

import pytest
from ranks import ROOT

C10D = "weft.torch._c10d"
DEVICE = "weft.torch._device"
HF = "weft.hf"  # which lies above all else
# The modules of weft.torch that lie below the back end. They import only weft and each other.
LEAVES = {"weft.torch._compat", "weft.torch._support", "weft.torch._tensors"}
VENDOR_NAME = re.compile(r"torch\.(cuda|npu|backends\.cuda|_C\._cuda_\w+)(\.|$)")


def read_package():
    """Each module's source, by its name. A package is named with its `__init__`."""
    folder = ROOT / "python"
    return {
        ".".join(path.relative_to(folder).with_suffix("").parts): path.read_text()
        for path in folder.glob("weft/**/*.py*")
        if path.suffix in (".py", ".pyi")
    }


def is_in(name, package):
    return f"{name}.".startswith(f"{package}.")


def imported_names(module, tree):
    """Dotted names, from import statements at any depth."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = module.split(".")[: -node.level] if node.level else []
            base += [node.module] if node.module else []
            yield from (".".join([*base, alias.name]) for alias in node.names)


def defining_module(name, sources):
    while name and name not in sources and f"{name}.__init__" not in sources:
        name = name.rpartition(".")[0]
    return name if name in sources else f"{name}.__init__"


def is_leaf(module):
    return module in LEAVES or is_in(module, DEVICE)


def may_import(module, other):
    if is_in(module, HF) or is_in(other, HF):
        return is_in(module, HF)
    if not is_in(other, "weft.torch"):
        return True
    if is_leaf(module):
        return is_leaf(other)
    if is_in(module, C10D):
        return is_leaf(other) or is_in(other, C10D)
    return is_in(module, "weft.torch")


def violations(sources):
    graph = {}
    for module, source in sources.items():
        tree = ast.parse(source)
        names = set(imported_names(module, tree))
        graph[module] = {defining_module(name, sources) for name in names if is_in(name, "weft")}
        for other in sorted(graph[module]):
            if not may_import(module, other):
                yield f"{module} imports {other}"
        uses_torch = is_in(module, "weft.torch") or is_in(module, HF)
        if not uses_torch and any(is_in(name, "torch") for name in names):
            yield f"{module} imports torch"
        names |= {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        if not is_in(module, DEVICE) and any(map(VENDOR_NAME.match, names)):
            yield f"{module} names torch.cuda or torch.npu"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a cycle: {' -> '.join(error.args[1])}"


def test_the_package_keeps_its_layers():
    sources = read_package()
    assert sources.keys() > {*LEAVES, f"{C10D}.backend", "weft._groups"}
    assert list(violations(sources)) == []


@pytest.mark.parametrize(
    ("module", "addition", "complaint"),
    [
        ("weft._exit", "if False:\n from weft._groups import Group", "a cycle"),
        ("weft._streams", "import weft", "a cycle"),
        (f"{C10D}.work", "def f():\n from . import backend", "a cycle"),
        ("weft._trace", "def f():\n import weft.torch._support", "imports weft.torch._support"),
        ("weft._trace", "from weft import torch", "imports weft.torch.__init__"),
        ("weft.torch._groups", "import weft.hf._ranks", "imports weft.hf._ranks"),
        ("weft._trace", "from torch import Tensor", "imports torch"),
        (f"{C10D}.work", "from .._matmul import portable", "imports weft.torch._matmul.portable"),
        (f"{DEVICE}.npu", f"from {C10D}.reduction import OPS", f"imports {C10D}.reduction"),
        (f"{C10D}.call", "torch.cuda.current_stream()", "names torch.cuda"),
        (f"{C10D}.call", "torch.npu.synchronize()", "names torch.cuda or torch.npu"),
        ("weft.torch._groups", "from torch.backends import cuda", "names torch.cuda"),
    ],
)
def test_that_check_sees_a_violation(module, addition, complaint):
    sources = read_package()
    sources[module] += addition
    assert any(complaint in violation for violation in violations(sources))
