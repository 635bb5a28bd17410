"""Runs every language model type of transformers on two ranks.

As a program, it records the results in docs/models.md and tests/python/right_model_types.txt.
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
RELEASE = ".".join(transformers.__version__.split(".")[:2])
HEADS = {"CausalLM": "Causal", "MaskedLM": "Masked", "Seq2SeqLM": "Sequence-to-sequence"}

_OWN_ATTENTION = "Attention of its own that weft cannot replace"
_OTHER_MIXING = "Recurrent, convolutional or other layers mix tokens"
_UNBUILT = "Not tested: fails at tiny size without weft, or needs other inputs or packages"
# The first pattern that matches a refusal gives its row.
_REASONS = {
    r"has cross-attention": "Cross-attention",
    r"each query's keys": "An indexer chooses each query's keys among all tokens",
    r"mask is a bias|adds a bias": "A bias on the scores other than ALiBi",
    r"chooses its blocks": "Block-sparse attention",
    r"mixes tokens outside attention|saw no call|attention cannot do": _OWN_ATTENTION,
    r"pass no labels": "Its own loss fails on text alone",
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
        if self.is_attention_only is False or "layers mix tokens" in self.reason:
            return _OTHER_MIXING
        assert rows, f"{self.kind} was refused for a new reason: {self.reason}"
        return rows[0]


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
        if head != "CausalLM" and row == _OWN_ATTENTION:
            row = "Attention or other mixing of its own"
        lines.append(f"| {HEADS[head]} | {row} | {', '.join(kinds)} |")
    return "\n".join(lines) + "\n"


def recorded_tables():
    return DOCUMENT.read_text().partition(_BEGIN)[2].partition(_END)[0]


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
    before, rest = DOCUMENT.read_text().split(_BEGIN)
    DOCUMENT.write_text(before + _BEGIN + tables(found) + _END + rest.partition(_END)[2])
    RIGHT.write_text("\n".join(right_types(found)) + "\n")
