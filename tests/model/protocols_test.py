"""Checks the model of the rounds with spin, and docs/protocols.md against the model and the C."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
MODEL = "".join(path.read_text() for path in sorted(HERE.glob("*.pml")))
PAGE = (ROOT / "docs/protocols.md").read_text()

needs_spin = pytest.mark.skipif(not shutil.which("spin"), reason="no spin")

# Bounds, as bounds.pml describes them.
SEARCHES = {
    "calls": "RANKS=2 CALLS=2 MISTAKES=1",
    "chunks": "RANKS=2 CALLS=3 CHUNKS=2 KINDS=SLOTS+PAIRS MISTAKES=1",
    "ahead": "RANKS=2 CALLS=1 CHUNKS=5 KINDS=AHEAD",
    "faults": "RANKS=2 CALLS=2 KINDS=SLOTS+DIRECT FAULTS=2",
    "faults-and-mistakes": "RANKS=2 CALLS=2 KINDS=PAIRS FAULTS=1 MISTAKES=1",
    "faults-ahead": "RANKS=2 CALLS=1 KINDS=AHEAD FAULTS=1",
    "three-calls": "RANKS=3 CALLS=3 KINDS=SLOTS+PAIRS SLEEPS=0",
    "three-mistakes": "RANKS=3 CALLS=2 KINDS=PAIRS MISTAKES=1",
    "three-faults": "RANKS=3 CALLS=1 KINDS=SLOTS FAULTS=1",
}
FULL_SEARCHES = {
    "two": "RANKS=2 CALLS=2 FAULTS=1 MISTAKES=1",
    "two-mistakes": "RANKS=2 CALLS=3 KINDS=SLOTS+PAIRS MISTAKES=3",
    "three": "RANKS=3 CALLS=2 MISTAKES=1 SLEEPS=0",
    "three-ahead": "RANKS=3 CALLS=1 CHUNKS=5 KINDS=AHEAD",
    "three-long": "RANKS=3 CALLS=2 KINDS=SLOTS FAULTS=1",
    "three-double": "RANKS=3 CALLS=1 KINDS=SLOTS FAULTS=2",
    "four": "RANKS=4 CALLS=2 KINDS=PAIRS",
}

# For each rule, a search that passes with it, and the property that fails without it.
RULES = {
    "SECOND_SLOT": ("chunks", "no_early_overwrite"),
    "SECOND_LINE": ("three-calls", "no_early_overwrite"),
    "FLAG_LAST": ("calls", "no_early_read"),
    "FLAG_PER_WRITER": ("ahead", "no_early_read"),
    "OWN_MESSAGE": ("calls", "no_early_overwrite"),
    "HEADER_COMPARISON": ("calls", "same_verdict"),
    "WAIT_AFTER_REFUSAL": ("chunks", "no_early_overwrite"),
    "SWAP": ("chunks", "no_early_read"),
    "SWAP_ONLY_ON_SUCCESS": ("chunks", "no_early_read"),
    "FOURTH_BUFFER": ("ahead", "no_early_overwrite"),
    "BARE_FLAG_AHEAD": ("ahead", "no_early_overwrite"),
    "CLOSING_ROUND": ("calls", "no_wrong_result"),
    "CHECK_AFTER_READ": ("faults", "no_wrong_result"),
    "POLL_BEFORE_SLEEP": ("calls", "no_lost_wake_up"),
    "EPOCH": ("calls", "no_lost_wake_up"),
    "NOTIFY_ON_COMPLETION": ("calls", "no_lost_wake_up"),
    "NOTIFY_ON_REFUSAL": ("calls", "no_lost_wake_up"),
    "NOTIFY_AHEAD": ("ahead", "no_lost_wake_up"),
    "NOTIFY_ON_BREAK": ("faults", "no_lost_wake_up"),
    "NOTIFY_ON_LEAVING": ("faults", "no_lost_wake_up"),
    "LOOK_AFTER_WAIT": ("faults", "no_early_read"),
    "RECORD_LOCK": ("faults", "no_deadlock"),
    "CLOSING_FLAG": ("faults", "no_deadlock"),
    "SECOND_LOOK": ("faults", "no_false_accusation"),
    "CAUSE_FIRST": ("faults", "whole_cause"),
    "COMPARE_AND_SWAP": ("faults", "same_cause"),
    "WRITE_ONCE": ("faults", "same_cause"),
}


def search(folder, bounds, *, optimize="-O0", depth=10_000, megabytes=4096):
    """Returns the property that is violated, or None after an exhaustive search."""

    def run(*command):
        return subprocess.run(
            command, cwd=folder, check=True, capture_output=True, text=True
        ).stdout

    for path in HERE.glob("*.pml"):
        shutil.copy(path, folder)
    defines = [f"-D{word}" for word in bounds.split()]
    run("spin", *defines, "-a", "group.pml")
    run(
        "cc",
        optimize,
        "-w",
        "-DSAFETY",
        "-DCOLLAPSE",
        f"-DMEMLIM={megabytes}",
        "pan.c",
        "-o",
        "pan",
    )
    # The observer judges the end states, since a dead rank may stop anywhere.
    report = run("./pan", "-E", "-n", "-w22", f"-m{depth}")
    print(report)
    if "errors: 0" not in report:
        trail = run("spin", *defines, "-t", "-p", "group.pml")
        print(trail)
        return re.search(r"^\s*violated: (\w+)", trail, re.MULTILINE)[1]
    assert "Full statespace search" in report
    assert not re.search("too small|not completed|MEMLIM|out of memory", report), "cut off"
    return None


@needs_spin
@pytest.mark.parametrize("name", SEARCHES)
def test_the_model_holds(name, tmp_path):
    assert search(tmp_path, SEARCHES[name]) is None


@needs_spin
@pytest.mark.full
@pytest.mark.parametrize("name", FULL_SEARCHES)
def test_the_model_holds_for_larger_bounds(name, tmp_path):
    assert search(tmp_path, FULL_SEARCHES[name], optimize="-O2") is None


@needs_spin
@pytest.mark.parametrize("rule", RULES)
def test_the_model_fails_without_a_rule(rule, tmp_path):
    name, violated = RULES[rule]
    assert search(tmp_path, f"{SEARCHES[name]} NO_{rule} PROPERTY={violated}") == violated


@needs_spin
@pytest.mark.parametrize("limit", [{"depth": 20}, {"megabytes": 40}])
def test_a_search_that_is_cut_off_does_not_pass(limit, tmp_path):
    with pytest.raises(AssertionError, match="cut off"):
        search(tmp_path, SEARCHES["calls"], **limit)


def rows_under(heading):
    """The names in backquotes, by row and column."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    assert rows
    return [[re.findall("`(.+?)`", cell) for cell in row] for row in rows]


def test_every_rule_is_tested_and_listed():
    assert set(re.findall(r"\bNO_(\w+)", MODEL)) == set(RULES)
    listed = {row[0][0]: row[-1][0] for row in rows_under("The rules")}
    assert listed == {f"NO_{rule}": violated for rule, (_, violated) in RULES.items()}


def test_the_page_lists_the_searches():
    listed = [row[0][0] for row in rows_under("The searches")]
    assert listed == [*SEARCHES.values(), *FULL_SEARCHES.values()]


def test_the_parts_that_the_page_maps_exist():
    for parts, functions, (file,) in rows_under("Where the model lies in the C code"):
        for part in parts:
            assert re.search(rf"(inline|#define|proctype) {part}\(", MODEL), part
        source = (ROOT / "src" / file).read_text()
        for function in functions:
            definition = rf"^\w[^;(\n]*\b{function}\([^;{{]*\)\n{{"
            assert re.search(definition, source, re.MULTILINE), f"{function} in {file}"
