"""The project's own rules: the layout of the C source, and what the library exports."""

import re
import subprocess
import sys
from pathlib import Path

import layout
import pytest
from layout import ROOT

import weft

SOURCES = layout.read_sources()
PACKAGE = Path(weft.__file__).parent


def test_src_has_the_planned_folders_and_none_is_too_long():
    lines = layout.lines_by_folder(SOURCES)
    assert {name[4:] for name in lines if name.startswith("src/")} == set(layout.MAY_USE)
    assert {name: count for name, count in lines.items() if count > layout.MAX_LINES} == {}


def test_the_rules_have_no_cycle():
    assert layout.find_cycle(layout.MAY_USE) == []


def test_each_folder_uses_only_what_it_may():
    assert layout.forbidden_uses(SOURCES) == []


def test_no_files_use_each_other_in_a_cycle():
    assert layout.cycles(SOURCES) == []


def test_only_the_vendors_files_name_the_vendor():
    assert layout.vendor_mentions(SOURCES) == []


def calling(function):
    return f"\nvoid weft_planted(void)\n{{\n    {function}();\n}}\n"


@pytest.mark.parametrize(
    ("check", "path", "added"),
    [
        (layout.forbidden_uses, "src/base/wait.c", '#include "group/group.h"'),
        (layout.forbidden_uses, "src/stream/work.c", '#include "../group/group.h"'),
        (layout.forbidden_uses, "src/p2p/match.c", calling("weft_all_reduce")),
        (layout.cycles, "src/p2p/match.c", calling("weft_p2p_post")),
        (layout.cycles, "src/p2p/match.h", '#include "p2p/shm.h"'),
        (layout.vendor_mentions, "src/p2p/match.c", "/* cudaFree */"),
    ],
)
def test_the_checks_see_a_planted_fault(check, path, added):
    assert path[:-2] in "".join(check({**SOURCES, path: SOURCES[path] + added}))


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
