"""A program written against a release keeps working."""

import re

import api
import pytest


def test_the_api_has_only_grown():
    current, recorded = api.current(), api.recorded()
    assert not sorted(api.lost(recorded, current)), "programs rely on these: keep them"
    assert not sorted(current - recorded), "record these with `make api`"


def test_every_variable_is_in_the_manual():
    page = (api.ROOT / "docs/settings.md").read_text()
    first_cells = re.findall(r"^\|([^|]*)", page, re.MULTILINE)
    listed = re.findall(r"WEFT_[A-Z0-9_]+", "".join(first_cells))
    read = {line.split()[1] for line in api.recorded() if line.startswith("Variable")}
    assert read == set(listed)


HEADER = """
#define WEFT_MOST 4
#define WEFT_MAX_ITEMS 512
typedef enum weft_kind { WEFT_A = 1, WEFT_B } weft_kind;
typedef struct weft_fixed { int a; } weft_fixed;
typedef struct weft_options { size_t size; int32_t b; } weft_options;
WEFT_API int weft_call(const weft_options *options, weft_kind kind);
"""


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        ("WEFT_B }", "WEFT_B, WEFT_C }", True),
        ("int32_t b;", "int32_t b; int32_t c;", True),
        ("weft_kind kind", "weft_kind which", True),
        ("WEFT_B }", "WEFT_C, WEFT_B }", False),
        ("int32_t b;", "int32_t c; int32_t b;", False),
        ("int32_t b;", "int64_t b;", False),
        ("int a;", "int a; int c;", False),
        ("weft_kind kind", "weft_kind kind, int more", False),
        ("weft_call", "weft_run", False),
        ("MOST 4", "MOST 3", False),
        ("MOST 4", "MOST 5", False),
        ("ITEMS 512", "ITEMS (1 << 14)", True),
        ("ITEMS 512", "ITEMS 511", False),
        ("MAX_ITEMS", "MAX_THINGS", False),
    ],
)
def test_the_check_tells_changes_in_c_apart(old, new, compatible):
    lost = api.lost(set(api.c_lines(HEADER)), set(api.c_lines(HEADER.replace(old, new))))
    assert (not lost) == compatible


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a, b=2: 0, False),
        (lambda a, c=2, b=1: 0, False),
        (lambda x, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
    ],
)
def test_the_check_tells_changes_in_python_apart(changed, compatible):
    before = set(api.function_lines("f", lambda a, b=1: 0))
    assert (before <= set(api.function_lines("f", changed))) == compatible
