"""The rules of the C source's layout. Run as a script, it prints what breaks them."""

import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]
MAX_LINES = 5000

# What a folder of src/ may use besides itself, base/ and the public headers' types.
P2P = {"kernel", "net", "call", "transport", "monitor"}
GROUP = {"kernel", "device", "stream", "call"}
ALGORITHM = {"kernel", "heap", "stream", "call", "group", "api"}
MAY_USE = {
    "base": set(),
    "simd": set(),
    "kernel": {"simd"},
    "heap": set(),
    "device": set(),
    "stream": {"device"},
    "net": set(),
    "call": {"kernel"},
    "transport": {"kernel", "net", "call"},
    "monitor": {"net", "call", "transport"},
    "bootstrap": {"kernel", "net", "call", "transport", "monitor"},
    "p2p": P2P,
    "coll": P2P | {"p2p"},
    "ccl": {"device", "call"},
    "backend": P2P | {"bootstrap", "p2p", "coll"},
    "group": GROUP,
    "offload": GROUP | {"ccl", "group"},
    "api": P2P | GROUP | {"bootstrap", "p2p", "coll", "ccl", "backend", "group", "offload"},
    "attention": ALGORITHM,
    "recurrence": ALGORITHM | {"attention"},
    "experts": ALGORITHM,
    "matmul": ALGORITHM,
    "loss": ALGORITHM | {"matmul"},
    "recompute": ALGORITHM,
}
VENDOR = re.compile(r"cuda|nccl|hccl|ascend\b|(?<![a-z])acl", re.IGNORECASE)
NAMES_A_VENDOR = (
    *("src/device/cuda/", "src/ccl/nccl/"),
    *("src/device/acl/", "src/ccl/hccl/"),
    "src/api/vendor.c",
)


def read_sources():
    paths = [
        path for top in ("src", "cli", "python/binding") for path in (ROOT / top).rglob("*.[ch]")
    ]
    return {str(path.relative_to(ROOT)): path.read_text() for path in sorted(paths)}


def code_of(text):
    return re.sub(r"""/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", " ", text, flags=re.S)


def externs_of(text):
    """The functions and variables that a .c file defines for others."""
    start = r"^(?!(?:WEFT_\w+ )*(?:static|typedef|extern)\b)\w[\w \t*]*?[\s*](\w+)"
    code = code_of(text)
    functions = re.findall(start + r"\([^;{}]*\)\n\{", code, re.M)
    variables = re.findall(start + r"(?:\[\w*\])?(?: =|;)", code, re.M)
    return {name for name in functions + variables if name != "main" and "_" in name}


def find_uses(sources):
    """For each file, the files whose header it includes or whose definitions it names."""
    definers = {}
    for path, text in sources.items():
        for name in externs_of(text) if path.endswith(".c") else ():
            definers.setdefault(name, set()).add(path)
    includes, calls = {}, {}
    for path, text in sources.items():
        top, folder = path.split("/")[0], str(Path(path).parent)
        includes[path] = {
            next((p for p in (f"{folder}/{name}", f"{top}/{name}") if p in sources), f"src/{name}")
            for name in re.findall(r'#\s*include\s+"([^"]+)"', text)
        }
        code = re.sub(r"WEFT_PER_ISA\(\w+\)", "", code_of(text))  # which adds a suffix
        if path.endswith(".h"):  # only inline functions call anything
            code = " ".join(re.findall(r"^\{.*?^\}", code, re.M | re.S))
        names = set(re.findall(r"(?<![\w.>])\w+", code))
        calls[path] = {
            definer
            for name in names & definers.keys()
            if path not in definers[name]
            for definer in definers[name]
            if definer.split("/")[0] in (top, "src")
        }
    return includes, calls


def forbidden_uses(sources):
    includes, calls = find_uses(sources)
    return [
        f"{path} uses {used}"
        for path in sources
        if path.startswith("src/")
        for used in sorted(includes[path] | calls[path])
        if used.split("/")[1] not in {"base", (own := path.split("/")[1]), *MAY_USE[own]}
    ]


def find_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return [" -> ".join(reversed(error.args[1]))]
    return []


def cycles(sources):
    """A cycle of includes, and one of calls. A .c file and its header count as one."""
    includes, calls = find_uses(sources)
    modules = {}
    for path, text in sources.items():
        module, names = path[:-2], set(re.findall(r"\w+", code_of(text)))
        inlined = {
            header
            for header in includes[path]
            if names & set(re.findall(r"static inline [^(]*?(\w+)\(", sources.get(header, "")))
        }
        modules.setdefault(module, set()).update(
            {used[:-2] for used in calls[path] | inlined} - {module}
        )
    return find_cycle(includes) + find_cycle(modules)


def lines_by_folder(sources):
    lines = Counter()
    for path, text in sources.items():
        lines["/".join(Path(path).parent.parts[:2])] += text.count("\n")
    return lines


def vendor_mentions(sources):
    return [
        path
        for path, text in sources.items()
        if path.startswith("src/") and not path.startswith(NAMES_A_VENDOR) and VENDOR.search(text)
    ]


if __name__ == "__main__":
    found = read_sources()
    sizes = lines_by_folder(found)
    print(*forbidden_uses(found), *cycles(found), sep="\n")
    print("name a vendor:", *vendor_mentions(found))
    print(dict(sizes), "src:", sum(n for name, n in sizes.items() if name.startswith("src")))
