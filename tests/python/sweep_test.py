"""No language model type of transformers is silently wrong, and the document lists the refused."""

import re

import model_types
import pytest
import sweep
from ranks import FULL

RIGHT = set(sweep.RIGHT.read_text().split())
HYBRID = sweep.hybrid_types()
# What is recorded is of one release. In others, a few of its types fail without weft.
IS_RECORDED_RELEASE = f"transformers {sweep.RELEASE} " in sweep.recorded_tables()
EXPECTED = ("right",) if IS_RECORDED_RELEASE else ("right", "unbuilt")
STALE = "run `python tests/support/sweep.py`"
# One of each family that needs help.
REQUIRED = {"bart", "deepseek_v3", "falcon+alibi", "gemma2", "gpt2", "gpt_oss", "llama4_text"}
REQUIRED |= {"mixtral", "qwen2_moe", "roberta", "whisper"}
SOME = {
    "CausalLM": sorted({*model_types.TYPES[::6], *REQUIRED}),
    "MaskedLM": ["distilbert", "modernbert", "roberta"],
    "Seq2SeqLM": ["t5"],
}


def assert_none_wrong(results):
    assert not [each for each in results if each.outcome in ("wrong", "failed")]
    causal = [each for each in results if each.head == "CausalLM"]
    assert not [each for each in causal if each.kind in RIGHT and each.outcome not in EXPECTED]


def test_no_model_type_is_silently_wrong():
    results = sweep.run(model_types.TYPES_BY_HEAD if FULL else SOME)
    assert_none_wrong(results)
    assert set(sweep.right_types(results)) >= REQUIRED
    assert sum(each.outcome == "unbuilt" for each in results) < len(results) / 10
    unhelped = [each for each in results if each.outcome == "right" and not any(each.way())]
    assert not [each for each in unhelped if each.is_attention_only is False]
    if not IS_RECORDED_RELEASE:
        return
    swept = {(sweep.HEADS[each.head], each.kind) for each in results}
    recorded = {
        key: row for key, row in sweep.listed(sweep.recorded_tables()).items() if key in swept
    }
    assert sweep.listed(sweep.tables(results)) == recorded, STALE
    ways = {each.kind: each.way() for each in results if any(each.way())}
    assert ways.items() <= HYBRID.items(), STALE
    if FULL:
        assert sweep.tables(results) == sweep.recorded_tables(), STALE
        assert ways == HYBRID, STALE
        outcomes = [each.outcome for each in results if each.is_attention_only is not None]
        assert outcomes.count("right") >= 0.9 * len(outcomes)


@pytest.mark.parametrize("task", [model_types.padded, model_types.packed])
def test_none_is_wrong_on_padded_or_packed_rows(task):
    """XLM's padding mask is its own, and some models never keep packed documents apart."""
    kinds = (
        model_types.TYPES if FULL else ["bart", "falcon+alibi", "gemma2", "gpt_oss", "llama4_text"]
    )
    apart = [each for each in kinds if each in HYBRID and task is model_types.packed]
    results = sweep.run({"CausalLM": [each for each in kinds if each not in apart]}, task=task)
    results += sweep.run({"CausalLM": apart}, task=model_types.packed_apart) if apart else []
    refusals = "XLMWithLMHeadModel does not just keep its queries|would not treat each as a row"
    refusals += "|in Kolibri.* depends on another document's tokens"
    assert_none_wrong([each for each in results if not re.search(refusals, each.reason)])


@pytest.mark.full
@pytest.mark.parametrize("size", [1, 3])
def test_the_same_on_other_numbers_of_ranks(size):
    assert_none_wrong(sweep.run({"CausalLM": model_types.TYPES}, size))
