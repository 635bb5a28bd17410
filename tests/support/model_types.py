"""The language model types of transformers, built tiny, and run split beside whole."""

import contextlib
import copy
import dataclasses
import re
import warnings

import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto

import weft.hf
import weft.torch
from weft.torch._attention.guard import calls
from weft.torch._attention.hf import whole_layers

# Settings of published checkpoints that change how a type attends, or what else mixes its tokens.
VARIANTS = {
    "big_bird+full": {"attention_type": "original_full"},
    "falcon+alibi": {"alibi": True},
    "lfm2+conv": {"layer_types": ["conv", "full_attention", "conv"]},
    "minimax_m3_vl_text+indexed": {"layer_types": ["indexed_attention"] * 3, "index_n_heads": 2},
    "qwen4_exp_text+ngrams": {"ple_layer_ids": [2], "eos_token_id": 2},
}
TYPES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VARIANTS})
# By the name of their AutoModelFor class.
TYPES_BY_HEAD = {
    "CausalLM": TYPES,
    "MaskedLM": sorted(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "Seq2SeqLM": sorted(modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
VOCABULARY, LENGTH, LAYERS = 101, 75, 3

# The first pattern that matches a setting's name gives its value. Windows and other thresholds lie
# between a shard's length and the sequence's, and past the length of the guard's probe.
SIZES = {
    r"pad_token_id": 0,
    r".*_token_(id|index)": 2,
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?|.*_vocab(_size(_base)?)?": VOCABULARY,
    r"(sliding_|attention_|keep_)?window(_size)?|floor_scale|log_scaling_n_floor": 60,
    r"local_attention": 120,
    r"max_position_embeddings|n_positions": 128,
    r"num_kv_shared_layers|num_(nextn_predict|mtp)_layers": 0,
    r"(num_hidden|num|n|(num_)?(de|en)coder|n_(input|output|recurrent))_layers?": LAYERS,
    r"num_layers_per_stack|num_blocks": LAYERS,
    r"first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"n_groups?|topk_group|num_expert_group|o_groups|mamba_n_groups": 1,
    r"num_experts_per_tok(en)?|moe_(top_?)?k": 2,
    r"(moe_num|n_routed|num|num_local)_experts|zero_expert_num": 4,
    r"(swa_)?num_(key_value|kv)_heads|num_query_groups": 2,
    r".*_heads|n_head": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r".*head_?dim|d_head|dim_head|kv_channels|mamba_d_head|attention_head_size": 16,
    r"hidden_size|d_model|n_embd|emb_dim|.*embedding_(size|dim)|word_embed_proj_dim": 64,
    r"hidden_size_global|adapter_in_dim|true_hidden_size|intra_bottleneck_size|dim|d_latents": 64,
    r"lru_width|mamba_d_ssm|.*_embed_dim|attention_hidden_size": 64,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|dff|d_inner|dim_ff|d_ff|feed_forward_size": 48,
    r".*_rank|hc_lowrank|.*state_size|mamba_d_state|.*chunk_?size|hidden_size_per_layer_input": 16,
}
SETTINGS = {
    r".*(drop(out)?|dropout_(prob|rate)|jitter_noise|jitter_eps)": 0.0,
    r"initializer_range|init_std": 0.2,
    r"is_decoder|output_router_logits|use_sliding_window": True,
    r"(router_)?aux_loss_coef": 0.5,
    r"attention_chunk_size": 28,
    r"attn_logit_softcapping": 2.0,
}
# What the patterns do not fit, by the type of a configuration or of a part of one.
EXCEPTIONS = {
    r"bamba": {"mamba_d_head": 32, "attn_layer_indices": [1]},
    r"cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    r"dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4, "hidden_size": 64},
    },
    r"deepseek_v2|dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    r"dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    r"dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    r"esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "mask_token_id": 1},
    r"esmc": {"num_key_value_heads": 4},
    r"gemma3n_text": {"pad_token_id": 1},  # whose embedding of zeros gives NaN gradients
    r"gemma4.*_text": {"global_head_dim": 16, "per_layer_config": None},
    r"gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    r"granitemoehybrid": {"mamba_d_head": 32, "layer_types": ["mamba", "attention", "mamba"]},
    r"hunyuan_v1_.*|ministral|nemotron": {"head_dim": 16, "num_key_value_heads": 2},
    r"hy_v4": {"indexer_types": ["full"] * LAYERS},
    r"jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    r"kolibri1_1": {"kv_source_layers": None, "index_layers": None, "index_num_heads": 2},
    r"lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    r"mamba2": {"head_dim": 32},
    r"nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "moe"]},
    r"qwen4.*_text": dict.fromkeys(["indexer_kv_heads", "indexer_compress_ratio"], 1)
    | dict.fromkeys(["indexer_n_heads", "indexer_head_dim", "indexer_budget"], 16),
    r"reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 5},
    r"xmod": {"default_language": "en_XX"},
    r"zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    r"zaya": {"num_experts_per_tok": 1},
}


def _lookup(table, name):
    return next((value for key, value in table.items() if re.fullmatch(key, name)), None)


def _tiny_settings(default):
    settings, layers = {}, getattr(default, "num_hidden_layers", None)
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type, **_tiny_settings(value)}
        elif (setting := _lookup(SETTINGS, name)) is not None and value is not None:
            settings[name] = type(value)(setting)
        elif (size := _lookup(SIZES, name)) is not None and type(value) is int:
            settings[name] = size
        elif isinstance(value, list) and len(value) == layers:  # keep a layer of each kind
            kinds = [size] if size else list(dict.fromkeys(value))
            settings[name] = (kinds * LAYERS)[-LAYERS:]
    if "qk_rope_head_dim" in settings:  # latent attention
        settings.update(
            num_key_value_heads=4, **({"head_dim": 8} if "head_dim" in settings else {})
        )
    return settings | (_lookup(EXCEPTIONS, default.model_type) or {})


def tiny_model(kind, head="CausalLM", **settings):
    """The same weights on every rank. Those that start at zero are drawn too, so all count."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    config_class = transformers.CONFIG_MAPPING[kind.partition("+")[0]]
    tiny = _tiny_settings(config_class()) | VARIANTS.get(kind, {})
    if head != "CausalLM":
        tiny.pop("is_decoder", None)
    elif hasattr(config_class, "causal"):  # XLM's name for is_decoder
        tiny["causal"] = True
    if head == "SequenceClassification":  # which looks for the last token before the padding
        tiny["pad_token_id"] = 0
    config, auto = config_class(**tiny | settings), getattr(transformers, f"AutoModelFor{head}")
    with torch.device("meta"):
        count = auto.from_config(copy.deepcopy(config)).num_parameters()
    assert count < 2e7, f"{count} parameters"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return model.train()


def import_types(kinds):
    """Ranks are forks, so they need not each import every model."""
    for kind in kinds:
        with contextlib.suppress(Exception):  # the sweep reports it
            transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[kind.partition("+")[0]]]


def whole_loss(model, ids, labels, **arguments):
    """The next-token loss of one process, with any balancing loss."""
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        return model(input_ids=ids, labels=labels, use_cache=False, **arguments).loss
    logits = model(input_ids=ids, use_cache=False, **arguments).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def difference(model, plain, loss, want):
    """None, or how the loss or a gradient differs from one process's."""
    if not abs(loss - want) <= 1e-4 * abs(want):
        return f"the loss is {loss:.5f}, not {want:.5f}"
    floor = 1e-3 * max(each.grad.norm() for each in plain.parameters() if each.grad is not None)
    for (name, own), other in zip(model.named_parameters(), plain.parameters(), strict=True):
        got, right = (torch.zeros(p.shape) if p.grad is None else p.grad for p in (own, other))
        got = got.full_tensor() if hasattr(got, "full_tensor") else got
        if not (error := (got - right).norm() / (right.norm() + floor)) <= 1e-3:
            return f"the gradient of {name} is off by {error:.3g}"
    return None


def assert_same_share(cp, model, plain, share, want, case=None):
    """Finishes the step from this rank's `share` of the loss. `plain` has finished its own."""
    share.backward()
    cp.reduce_gradients(model)
    problem = difference(model, plain, cp.sum(share), want)
    assert problem is None, (type(model), case, problem)


class _WithoutAttention(TorchFunctionMode):
    """Zeroes attention's weights, which a router's are too few to be taken for."""

    has_convolution = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if name == "conv1d":
            self.has_convolution |= (args[1] if args[1:] else kwargs["weight"]).shape[-1] > 1
        has_many = name in ("softmax", "logsumexp") and args[0].ndim > 2 and args[0].shape[-1] > 4
        if name == "scaled_dot_product_attention" or has_many:
            return torch.full_like(result, torch.inf if name == "logsumexp" else 0)
        return result


@torch.no_grad()
def mixes_only_by_attention(model):
    """Without weft: whether, with no attention, no token's logits depend on another token."""
    ids, _ = _tokens()
    others = ids.index_fill(1, torch.arange(0, LENGTH, 2), 5)
    with _WithoutAttention() as mode:
        first, second = (model(each, use_cache=False).logits[:, 1::2] for each in (ids, others))
    return not mode.has_convolution and bool((first - second).norm() <= 1e-5 * first.norm())


def _tokens():
    ids = torch.randint(3, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    return ids, ids.masked_fill(torch.arange(LENGTH) < 9, -100)


# A task takes the model, and gives its loss in one process, or with `cp` this rank's share.


def _next_token(model, cp, ids, labels, **arguments):
    if cp:
        return model(**cp.prepare_batch(ids, labels, **arguments)).loss
    return whole_loss(model, ids, labels, **arguments)


def next_token(model, cp=None):
    return _next_token(model, cp, *_tokens())


def padded(model, cp=None):
    """One row on the left and one on the right. No label follows padding."""
    (ids, labels), tokens = _tokens(), torch.arange(LENGTH)
    is_real = torch.stack([tokens >= 11, tokens < 64])
    labels = labels.where(is_real & is_real.roll(1, 1), -100)
    return _next_token(model, cp, ids * is_real, labels, attention_mask=is_real.long())


# Each row has a document that is longer than any window.
_DOCUMENTS = [9, 1, 65], [62, 13]


def packed(model, cp=None):
    rows = [torch.cat([torch.arange(n) for n in row]) for row in _DOCUMENTS]
    return _next_token(model, cp, *_tokens(), position_ids=torch.stack(rows))


def packed_apart(model, cp=None):
    """One process runs each document by itself, since a hybrid model would not keep them apart."""
    for each in (model.config, model.config.get_text_config()):
        if getattr(each, "output_router_logits", False):  # whose loss is that of a whole batch
            each.output_router_logits = False
    if cp:
        return packed(model, cp)
    ids, labels = _tokens()
    parts = [
        each for row, lengths in zip(ids, _DOCUMENTS, strict=True) for each in row.split(lengths)
    ]
    logits = torch.cat([model(each[None], use_cache=False).logits[0] for each in parts])
    return F.cross_entropy(
        logits.view(2, LENGTH, -1)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    )


def _each_token(model, cp, *inputs):
    ids, labels = (cp.shard(each, 1) if cp else each for each in _tokens())
    logits = model(**dict.fromkeys(inputs, ids)).logits
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / LENGTH


def masked_token(model, cp=None):
    return _each_token(model, cp, "input_ids")


def translation(model, cp=None):
    """Some of these types are decoders that can also take speech."""
    of_decoder = ["decoder_input_ids"] if model.config.is_encoder_decoder else []
    return _each_token(model, cp, "input_ids", *of_decoder)


TASKS = {"CausalLM": next_token, "MaskedLM": masked_token, "Seq2SeqLM": translation}


def _is_causal(model, head):
    """Other heads sit on decoders and on encoders."""
    if head in TASKS:
        return head != "MaskedLM"
    return type(model.config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING and any(
        getattr(each, "is_causal", type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
        for each in model.modules()
        if type(each).__name__.endswith("Attention")
    )


def _generation_problem(model, want, arguments):
    got = weft.hf.generate(model, **arguments)
    for step, (own, right) in enumerate(zip(got.logits, want.logits, strict=True)):
        if not (error := (own - right).norm() / right.norm()) <= 1e-4:
            return f"the logits of step {step} are off by {error:.3g}"
    return None if got.sequences.equal(want.sequences) else "the tokens differ"


def generation_outcome(kind, length=LENGTH - 20, **settings):
    """As `outcome`, for 12 tokens after a prompt whose first row is padded."""
    ids, mask = _tokens()[0][:, :length], torch.ones(2, length, dtype=torch.long)
    mask[0, : length // 5] = 0
    arguments = {"input_ids": ids * mask, "attention_mask": mask, "pad_token_id": 0}
    arguments |= {"max_new_tokens": 12, "eos_token_id": None, "do_sample": False, "num_beams": 1}
    arguments |= {"output_logits": True, "return_dict_in_generate": True}
    try:
        model = tiny_model(kind, **settings).eval()
        for each in (model.config, model.config.get_text_config()):
            if getattr(each, "output_router_logits", False):  # with which generate fails
                each.output_router_logits = False
        want = copy.deepcopy(model).generate(**arguments)
        assert want.logits[-1].isfinite().all()
    except Exception as error:
        return "unbuilt", f"{type(error).__name__}: {error}"
    try:
        problem = _generation_problem(model, want, arguments)
        if problem and kind == "git":  # whose own cache shifts the padding if there is no image
            want = model.generate(**arguments, use_cache=False)
            problem = _generation_problem(model, want, arguments)
    except weft.Error as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    return ("wrong", problem) if problem else ("right", "")


def _how_it_splits(model):
    """What ran whole, and which of the other functions that mix tokens weft took over."""
    whole, results = whole_layers.names(model), calls._probe_results.get(model, {}).values()
    mixers = {name for each in results for name in getattr(each, "mixers", ())}
    return " ".join([*sorted(mixers - set(whole)), *(f"whole:{each}" for each in whole)])


def outcome(kind, head="CausalLM", task=None, **settings):
    """A collective. Gives right, refused, wrong, failed or unbuilt, and the reason or the way."""
    task = task or TASKS[head]
    try:
        model = tiny_model(kind, head, **settings)
        plain = copy.deepcopy(model)
        (want := task(plain)).backward()
        assert want.isfinite()
    except Exception as error:
        return "unbuilt", f"{type(error).__name__}: {error}"
    cp = weft.torch.ContextParallel(LENGTH, causal=_is_causal(model, head))
    try:
        with cp, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "weft cannot split")
            loss = task(model, cp)
        loss.backward()
    except weft.Error as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    cp.reduce_gradients(model)
    cp.group.all_reduce(loss := loss.detach())
    problem = difference(model, plain, loss.item(), want.item())
    return ("wrong", problem) if problem else ("right", _how_it_splits(model))
