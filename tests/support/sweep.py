"""Runs every language model type of transformers on two ranks.

As a program, it records the results in docs/models.md, docs/hybrid.md and
tests/python/right_model_types.txt.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import model_types
import transformers
from ranks import ROOT, on_torch_ranks

DOCUMENT, RIGHT = ROOT / "docs/models.md", ROOT / "tests/python/right_model_types.txt"
HYBRID = ROOT / "docs/hybrid.md"
RELEASE = ".".join(transformers.__version__.split(".")[:2])
HEADS = {"CausalLM": "Causal", "MaskedLM": "Masked", "Seq2SeqLM": "Sequence-to-sequence"}

_UNBUILT = "Not tested: fails at tiny size without weft, or needs other inputs or packages"
# The first pattern that matches a refusal gives its row.
_REASONS = {
    r"has cross-attention": "Cross-attention",
    r"chooses its blocks": "Blocks that depend on the length",
    r"pass no labels": "Its own loss fails on text alone",
    r"mixes tokens outside attention|saw no call|run whole": (
        "The model itself, and not one of its layers, relates tokens to each other"
    ),
}
_SPLIT_FUNCTIONS = {
    "torch_chunk_gated_delta_rule": "Gated delta rule",
    "mamba2_chunk_scan": "Mamba-2's scan",
    "causal_conv1d_fn": "Convolution",
}
_BEGIN, _END = "<!-- Written by tests/support/sweep.py. -->\n", "<!-- End of what it writes. -->"


class Result(NamedTuple):
    head: str
    kind: str
    outcome: str
    reason: str
    is_attention_only: bool | None  # asked only of causal models

    def row(self):
        """The reason under which the document lists a type that is not right."""
        if self.outcome == "unbuilt":
            return _UNBUILT
        rows = [row for pattern, row in _REASONS.items() if re.search(pattern, self.reason)]
        assert rows, f"{self.kind} was refused for a new reason: {self.reason}"
        return rows[0]

    def way(self):
        """What is split beside attention, and what runs whole, if the type is right."""
        parts = self.reason.split() if self.outcome == "right" else []
        split = [name for function, name in _SPLIT_FUNCTIONS.items() if function in parts]
        whole = (f"`{each.removeprefix('whole:')}`" for each in parts if each.startswith("whole:"))
        return ", ".join(split).capitalize(), ", ".join(whole)


def _run_one(head, kind, task, classifies):
    outcome, reason = model_types.outcome(kind, head, task)
    is_attention_only = None
    if classifies and head == "CausalLM" and outcome != "unbuilt":
        is_attention_only = model_types.mixes_only_by_attention(model_types.tiny_model(kind))
    return Result(head, kind, outcome, reason.partition("\n")[0], is_attention_only)


def run(kinds_by_head, size=2, task=None):
    """Starts the ranks, and gives a Result for each type."""
    pairs = [(head, kind) for head, kinds in kinds_by_head.items() for kind in kinds]
    model_types.import_types(kind for _, kind in pairs)
    with tempfile.TemporaryDirectory() as folder:

        @on_torch_ranks(size)
        def run_all(rank):
            classifies = rank == 0 and size == 2 and task is None
            results = [_run_one(head, kind, task, classifies) for head, kind in pairs]
            Path(folder, str(rank)).write_text(json.dumps(results))

        run_all(size)
        first, *others = (
            [Result(*each) for each in json.loads(Path(folder, str(rank)).read_text())]
            for rank in range(size)
        )
    for results in others:
        assert [each[:3] for each in results] == [each[:3] for each in first]
    return first


def _counts(name, results):
    outcomes = [each.outcome for each in results]
    counts = [outcomes.count(each) for each in ("right", "refused", "wrong", "unbuilt")]
    return f"| {name} | {' | '.join(map(str, [len(results), *counts]))} |"


def tables(results):
    lines = [
        f"| Language models of transformers {RELEASE} | Types | Correct | Refused | Silently wrong "
        "| Not tested |",
        "|---|---|---|---|---|---|",
    ]
    for head, name in HEADS.items():
        lines.append(_counts(name, [each for each in results if each.head == head]))
        if only := [each for each in results if each.head == head and each.is_attention_only]:
            lines.append(_counts(f"{name}, in which only attention mixes tokens", only))
    listed = {}
    for each in results:
        if each.outcome != "right":
            listed.setdefault((each.head, each.row()), []).append(each.kind)
    lines += ["", "| Models | Reason | Types |", "|---|---|---|"]
    for (head, row), kinds in sorted(listed.items()):
        lines.append(f"| {HEADS[head]} | {row} | {', '.join(kinds)} |")
    return "\n".join(lines) + "\n"


def table_of_ways(results):
    listed = {}
    for each in results:
        if any(way := each.way()):
            listed.setdefault(way, []).append(each.kind)
    lines = ["| Split, beside attention | Runs whole | Types |", "|---|---|---|"]
    for way, kinds in sorted(listed.items(), key=lambda each: (bool(each[0][1]), each[0])):
        lines.append(f"| {' | '.join(way)} | {', '.join(kinds)} |")
    return "\n".join(lines) + "\n"


def hybrid_types():
    """The types that docs/hybrid.md lists, each with its way."""
    rows = [line[2:-2].split(" | ") for line in recorded_tables(HYBRID).splitlines()[2:]]
    return {kind: (split, whole) for split, whole, kinds in rows for kind in kinds.split(", ")}


def _record(document, text):
    before, rest = document.read_text().split(_BEGIN)
    document.write_text(before + _BEGIN + text + _END + rest.partition(_END)[2])


def recorded_tables(document=DOCUMENT):
    return document.read_text().partition(_BEGIN)[2].partition(_END)[0]


def listed(tables):
    """The reason for each head's name and type that `tables` lists."""
    rows = [line.strip("| ").split(" | ") for line in tables.partition("\n\n")[2].splitlines()[2:]]
    return {(head, kind): reason for head, reason, kinds in rows for kind in kinds.split(", ")}


def right_types(results):
    return [each.kind for each in results if (each.head, each.outcome) == ("CausalLM", "right")]


if __name__ == "__main__":
    found = run(model_types.TYPES_BY_HEAD)
    for result in found:
        print(*result[:4])
    assert not [each for each in found if each.outcome in ("wrong", "failed")]
    _record(DOCUMENT, tables(found))
    _record(HYBRID, table_of_ways(found))
    RIGHT.write_text("\n".join(right_types(found)) + "\n")
