"""weft.hf.generate, against transformers' own generate in one process."""

import copy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import model_types
import peft
import pytest
import sweep
import torch
import torch.distributed as dist
import transformers
from models import VOCABULARY, byte_tokenizer, small_model
from ranks import BIN, DEADLINE, FULL, ROOT, die, on_torch_ranks
from tokenizers import decoders
from torch.distributed.tensor import parallel as styles
from transformers import GenerationConfig

import weft
from weft.hf import generate
from weft.torch import ContextParallel, weft_group

DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
PLAIN = {"max_new_tokens": 10, "eos_token_id": None, "pad_token_id": 0}
# One of each family that needs help, and of each score option.
KINDS = ["bart", "bloom", "deepseek_v3", "falcon+alibi", "gemma2", "gemma3", "gpt2", "gpt_neo"]
KINDS += ["gpt_neox_japanese", "gpt_oss", "llama4_text", "mixtral", "mpt", "openai-gpt", "opt"]
model_types.import_types(model_types.TYPES if FULL else KINDS)


def prompt(length=40, rows=1):
    return torch.randint(3, 100, (rows, length), generator=torch.Generator().manual_seed(length))


def assert_same(model, ids, **settings):
    settings = PLAIN | DETAILS | settings
    torch.manual_seed(1)
    want = copy.deepcopy(model).eval().generate(ids, **settings)
    torch.manual_seed(1 + dist.get_rank())
    got = generate(model, ids, **settings)
    assert got.sequences.equal(want.sequences)
    for name in "logits", "scores":
        torch.testing.assert_close(got[name], want[name], rtol=1e-4, atol=1e-4)
    return got


@on_torch_ranks(1, 2, 3)
def test_any_length_of_prompt(_rank):
    model = small_model()
    for length in 1, 2, 3, 4, 131:
        assert_same(model, prompt(length))
    assert generate(model, prompt(), **PLAIN).equal(model.generate(prompt(), **PLAIN))
    assert model.training and not any("forward" in vars(each) for each in model.modules())


@on_torch_ranks(2, 3)
def test_left_padding_and_early_ends(_rank):
    model, mask = small_model(), (torch.arange(40) >= torch.tensor([[0], [17], [39]])).long()
    ids = prompt(rows=3) * mask
    new = assert_same(model, ids, attention_mask=mask).sequences[:, 40:]
    ends = [int(new[row, step]) for row, step in enumerate((1, 6, 3))]
    new = assert_same(model, ids, attention_mask=mask, eos_token_id=ends).sequences[:, 40:]
    assert new.shape[1] <= 7 and new[0, -1] == 0
    assert_same(model, ids, eos_token_id=ends)  # the mask follows from the pad token


@on_torch_ranks(3)
def test_sampling_follows_rank_0(_rank):
    settings = {"do_sample": True, "temperature": 1.5, "top_k": 40, "num_return_sequences": 2}
    tokens = assert_same(small_model(), prompt(rows=2), **settings).sequences
    assert not tokens[0].equal(tokens[1])


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


@on_torch_ranks(2)
def test_processors_criteria_and_streamers(rank):
    model, ids, tokenizer = small_model(), prompt(), byte_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.ByteLevel()
    odd = [lambda _, scores: scores.index_fill(1, torch.arange(0, VOCABULARY, 2), -1e9)]
    odd = transformers.LogitsProcessorList(odd)
    assert_same(model, ids, logits_processor=odd, repetition_penalty=1.3, no_repeat_ngram_size=2)
    assert_same(model, ids, guidance_scale=1.5)
    letters = {"prefix_allowed_tokens_fn": lambda *_: list(range(64, 90))}
    text = tokenizer.decode(assert_same(model, ids, **letters).sequences[0, 43:45])
    stopped = assert_same(model, ids, stop_strings=text, tokenizer=tokenizer, **letters)
    assert stopped.sequences.shape[1] <= 45

    ours, theirs = Recorder(), Recorder()
    generate(
        model, ids, generation_config=GenerationConfig(**PLAIN), streamer=None if rank else ours
    )
    model.generate(ids, **PLAIN, streamer=theirs)
    assert rank or ours.calls == theirs.calls

    def by_own_clock(ids, _scores):
        return torch.tensor([ids.shape[1] == 45 - 3 * rank])

    assert generate(model, ids, **PLAIN, stopping_criteria=[by_own_clock]).shape[1] == 45


@on_torch_ranks(2)
def test_other_inputs_types_and_wrappers(_rank):
    model, ids = small_model(), prompt()
    embeds = model.get_input_embeddings()(ids).detach()
    assert assert_same(model, None, inputs_embeds=embeds).sequences.shape == (1, 10)
    with pytest.raises(weft.MismatchError, match="differ in inputs_embeds"):
        generate(model, inputs_embeds=embeds + dist.get_rank(), **PLAIN)
    assert_same(model, ids, position_ids=torch.arange(40)[None] * 2 + 5)
    assert_same(small_model("gpt2"), ids, token_type_ids=ids % 2)
    assert_same(model, ids, use_cache=False)
    model.generation_config.cache_implementation = "static"
    assert_same(model, ids)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.5)
    assert_same(peft.get_peft_model(small_model(), adapter), ids)
    compiled = small_model()
    want = compiled.generate(ids, **PLAIN)
    compiled.model.layers[0].compile(backend="eager")
    assert generate(compiled, ids, **PLAIN).equal(want)


@on_torch_ranks(2)
def test_16_bits(_rank):
    ids, forced = prompt(), {"prefix_allowed_tokens_fn": lambda *_: [7]} | PLAIN | DETAILS
    want = torch.cat(small_model().generate(ids, **forced).logits)
    for dtype, autocasts in (torch.bfloat16, False), (torch.float16, False), (torch.bfloat16, True):
        with torch.autocast("cpu", enabled=autocasts):
            got = generate(small_model() if autocasts else small_model().to(dtype), ids, **forced)
        assert (torch.cat(got.logits) - want).norm() < 8 * torch.finfo(dtype).eps * want.norm()
        assert got[-1].layers[0].keys.dtype == dtype


def all_positions(layer):
    dist.all_gather_object(held := [None] * dist.get_world_size(), layer.positions.tolist())
    return held


@on_torch_ranks(3)
def test_each_key_is_on_one_rank_and_a_layer_exchanges_once(_rank):
    model, group, counts = small_model(), weft_group(), []

    def count(_ids, scores):
        counts.append(group.counters.collectives + group.counters.exchanges)
        return scores

    settings = PLAIN | {"max_new_tokens": 120, "logits_processor": [count]}
    cache = generate(model, prompt(3000), **settings, return_dict_in_generate=True)[-1]
    held = all_positions(cache.layers[1])
    assert sorted(each for own in held for each in own) == list(range(3119))
    assert max(map(len, held)) - min(map(len, held)) <= 1
    assert cache.nbytes <= 1.05 * 3119 / 3 * (2 * 2 * 2 * 16 * 4)
    assert counts[-1] - counts[-2] == 2 + 3  # the layers; the logits, the token and whether to stop


@on_torch_ranks(3)
def test_a_window_is_spread_and_forgets(_rank):
    model = model_types.tiny_model("mistral", sliding_window=30, max_position_embeddings=1024)
    for new_tokens, most in (1, 10), (300, 10 + 33):
        cache = assert_same(model, prompt(200), max_new_tokens=new_tokens)[-1]
        assert all(10 <= len(own) <= most for own in all_positions(cache.layers[0]))


@on_torch_ranks(2)
def test_rotary_embeddings_that_change_on_the_way(_rank):
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert_same(model_types.tiny_model("llama", rope_parameters=dynamic), prompt(124))
    long = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    settings = {"original_max_position_embeddings": 64, "rope_parameters": long}
    assert_same(model_types.tiny_model("phi3", **settings), prompt(60), use_cache=False)


@on_torch_ranks(4)
def test_tensor_parallel_groups_of_context_ranks(rank):
    mesh, ids = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "tp")), prompt()
    model = small_model()
    want = model.generate(ids, **PLAIN)
    torch.manual_seed(0)
    sampled = model.generate(ids, **PLAIN, do_sample=True)
    for layer in model.model.layers:
        plan = dict.fromkeys(("gate_proj", "up_proj"), styles.ColwiseParallel())
        styles.parallelize_module(
            layer.mlp, mesh["tp"], plan | {"down_proj": styles.RowwiseParallel()}
        )
    assert generate(model, ids, mesh["cp"], **PLAIN).equal(want)
    assert generate(weft.torch.fuse_row_parallel(model), ids, mesh["cp"], **PLAIN).equal(want)
    torch.manual_seed(rank)
    assert generate(model, ids, mesh["cp"], **PLAIN, do_sample=True).equal(sampled)
    with pytest.raises(weft.MismatchError, match="input_ids"):
        generate(model, ids + mesh["tp"].get_local_rank(), mesh["cp"], **PLAIN)
    with pytest.raises(weft.MismatchError, match="ranks that hold the same shards"):
        generate(model, ids, **PLAIN)


@on_torch_ranks(2)
def test_no_model_type_is_silently_wrong(_rank):
    is_recorded_release = f"transformers {sweep.RELEASE} " in sweep.recorded_tables()
    right = set(sweep.RIGHT.read_text().split()) if is_recorded_release else set()
    hybrid = right & sweep.hybrid_types().keys()
    for kind in model_types.TYPES if FULL else KINDS:
        outcome, reason = model_types.generation_outcome(kind)
        if kind in hybrid:
            assert outcome == "unbuilt" or "serves only attention" in reason, (kind, reason)
        elif kind in ("moshi", "xlm") or kind not in right:
            assert outcome not in ("wrong", "failed"), (kind, reason)
        else:
            assert outcome == "right" or (outcome == "unbuilt" and kind not in KINDS), (
                kind,
                reason,
            )


@on_torch_ranks(2)
def test_attention_that_is_written_out_on_single_tokens(_rank):
    for kind in "bloom", "mpt", "gpt_neox_japanese":
        assert model_types.generation_outcome(kind, length=2) == ("right", ""), kind


@on_torch_ranks(1, 2)
def test_models_that_are_refused(_rank):
    for kind, reason in {
        "lfm2+conv": "mixes tokens in causal_conv1d_fn, but a split cache serves only attention",
        "qwen3_5": "gated_delta_rule",
        "mamba": "mixes tokens in MambaMixer",
        "moshi": "window of 60 tokens that its attention lacks",
        "xlm": "adds tokens of its own",
    }.items():
        outcome, message = model_types.generation_outcome(kind)
        assert outcome == "refused" and reason in message, (kind, message)
    model = small_model()
    model.model.norm.register_forward_hook(lambda _m, _x, y: y * (1 + (y.shape[1] == 1)))
    with pytest.raises(weft.Error, match="other logits token by token"):
        generate(model, prompt(), **PLAIN)


@on_torch_ranks(2)
def test_refusals_reach_every_rank_by_name(rank):
    model, ids = small_model(), prompt()
    right_padding = (torch.arange(40) < 30).long()[None]
    for settings, reason in [
        ({"num_beams": 2}, "beam search"),
        ({"generation_config": GenerationConfig(num_beams=3)}, "num_beams is 3"),
        ({"prompt_lookup_num_tokens": 3}, "assisted"),
        ({"assistant_model": model}, "assistant_model is set"),
        ({"past_key_values": transformers.DynamicCache()}, "past_key_values is set"),
        ({"cache_implementation": "static"}, "cache_implementation is 'static'"),
        ({"output_attentions": True}, "output_attentions"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"attention_mask": right_padding}, "must be on the left"),
        ({"max_new_tokens": 11}, "differ in max_new_tokens"),
        ({"input_ids": ids + 1}, "input_ids"),
        ({"input_ids": ids[:, 1:]}, "shape of the prompt"),
        ({"input_ids": ids[0]}, r"input_ids has shape \[40\]"),
        ({"input_ids": ids.tolist()}, "input_ids is a list"),
        ({"adapter_names": ["a"]}, "adapter_names is set"),
        ({"unknown_setting": 1}, "unknown_setting"),
    ]:
        streamer = Recorder()
        with pytest.raises((weft.Error, ValueError), match=reason):
            generate(
                model, **{"input_ids": ids} | PLAIN | (settings if rank else {}), streamer=streamer
            )
        assert streamer.calls == ["end"]
    with pytest.raises(weft.Error, match="padding must be at the start"):
        generate(model, ids, attention_mask=(torch.arange(40) != 9).long()[None], **PLAIN)
    with pytest.raises(weft.Error, match="inside `with cp:`"), ContextParallel(40):
        generate(model, ids, **PLAIN)
    with pytest.raises(weft.Error, match="must be a causal language model"):
        generate(model.model, ids, **PLAIN)
    assert_same(model, ids)


@on_torch_ranks(2)
def test_any_difference_between_the_models_is_found_in_any_call(rank):
    def next_float(weight):
        weight.data[77, 5] = weight.data[77, 5].nextafter(torch.tensor(9.0))

    for change, reason in [
        (lambda model: next_float(model.lm_head.weight), r"lm_head\.weight"),
        (lambda model: model.get_input_embeddings().weight.data.neg_(), "embed_tokens"),
        (lambda model: model.base_model.disable_adapter_layers(), "the active adapters"),
        (lambda model: setattr(model.config, "rms_norm_eps", 0.1), r"config\.rms_norm_eps"),
    ]:
        model = peft.get_peft_model(small_model(), peft.LoraConfig(task_type="CAUSAL_LM"))
        generate(model, prompt(), **PLAIN)
        if rank:
            change(model)
        with pytest.raises(weft.MismatchError, match=f"differ in .*{reason}"):
            generate(model, prompt(), **PLAIN)


@on_torch_ranks(2)
def test_other_threads(rank):
    model, ids = small_model().eval(), prompt()
    want, logits = model.generate(ids, **PLAIN), model(ids).logits

    def meanwhile(*_):
        if rank and threading.current_thread() is threading.main_thread():
            torch.testing.assert_close(pool.submit(model, ids).result().logits, logits)

    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(generate, model, ids, **PLAIN) for _ in range(2)]
        assert all(each.result().equal(want) for each in calls)
        model.model.norm.register_forward_hook(meanwhile)
        assert generate(model, ids, **PLAIN).equal(want)


@on_torch_ranks(2)
def test_a_rank_that_fails_or_dies_on_the_way(rank):
    def interrupt():
        raise KeyboardInterrupt

    def after_3(failure):
        return [lambda ids, scores: failure() if rank and ids.shape[1] == 43 else scores]

    model = small_model()
    with pytest.raises(ZeroDivisionError if rank else weft.RefusedError, match="division by zero"):
        generate(model, prompt(), **PLAIN, logits_processor=after_3(lambda: 1 / 0))
    with pytest.raises(KeyboardInterrupt if rank else weft.RefusedError):
        generate(model, prompt(), **PLAIN, logits_processor=after_3(interrupt))
    assert_same(model, prompt())
    with pytest.raises(weft.PeerLostError, match="rank 1 died"):
        generate(model, prompt(), **PLAIN, logits_processor=after_3(die))


@pytest.mark.full
@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_example_with_the_default_model(size):
    command = [BIN / "weft", "run", "-n", str(size), sys.executable, ROOT / "examples/generate.py"]
    output = subprocess.check_output([*command, "--check"], text=True, timeout=DEADLINE)
    assert "After 4000 tokens" in output and "Check passed" in output
