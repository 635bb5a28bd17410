"""The project's own rules: which folder may use which, and what the library exports."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import ROOT

import weft

# A folder may use itself and those of a lower level.
LEVELS = {
    "weft": 0,
    "base": 1,
    "heap": 2,
    "kernel": 2,
    "stream": 3,
    "store": 4,
    "backend": 5,
    "group": 6,
    "attention": 7,
    "matmul": 7,
    "recompute": 7,
}
SOURCES = sorted([*ROOT.glob("include/weft/*.h"), *ROOT.glob("src/**/*.[ch]")])
PACKAGE = Path(weft.__file__).parent


def forbidden_includes(folder, text):
    included = re.findall(r'#\s*include\s+(?:"([^"]+)"|<(weft/[^>]+)>)', text)
    return [
        path
        for path in map("".join, included)
        if ((other := path.split("/")[0]) != folder and LEVELS.get(other, 99) >= LEVELS[folder])
        or (folder != "backend" and path.startswith("backend/") and path.count("/") > 1)
    ]


def test_each_folder_uses_only_those_before_it():
    assert len(SOURCES) > 50
    found = {
        str(path): forbidden_includes(path.relative_to(ROOT).parts[1], path.read_text())
        for path in SOURCES
    }
    assert not {path: includes for path, includes in found.items() if includes}


@pytest.mark.parametrize(
    ("folder", "path"),
    [("base", "group/group.h"), ("stream", "../group/group.h"), ("group", "coll/shm/rounds.h")],
)
def test_that_check_sees_a_violation(folder, path):
    assert forbidden_includes(folder, f'#include "{path}"') == [path]


def test_the_library_exports_its_headers_and_nothing_else():
    headers = "".join(path.read_text() for path in ROOT.glob("include/weft/*.h"))
    table = subprocess.check_output(
        ["nm", "-D", "--defined-only", PACKAGE / "lib/libweft.so.0"], text=True
    )
    declared = set(re.findall(r"^WEFT_API [^(]*?(\w+)\(", headers, re.MULTILINE))
    assert {line.split()[-1] for line in table.splitlines()} == declared


def test_the_package_does_not_import_pytorch():
    subprocess.run(
        [sys.executable, "-c", "import sys, weft; sys.exit('torch' in sys.modules)"], check=True
    )
