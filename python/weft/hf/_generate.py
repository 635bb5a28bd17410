"""`generate`. transformers reads the settings and makes the processors, and weft runs the loop."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import threading
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import StoppingCriteriaList, StopStringCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput

import weft
from weft.hf import _agreement, _batch, _decodable
from weft.hf._decoder import Decoder, generating
from weft.torch._attention import scope
from weft.torch._attention.gradients import data_parallel
from weft.torch._attention.hf.call import check_adapter
from weft.torch._groups import AnyGroup, weft_group

_ONLY_SAMPLING = "only greedy search and sampling work over a split cache"
_OWN_CACHE = "weft makes the cache, and splits it across the ranks"
_REFUSED = {
    "assistant_model": f"assisted generation does not work: {_ONLY_SAMPLING}",
    "custom_generate": _ONLY_SAMPLING,
    "cache": _OWN_CACHE,
    "past_key_values": _OWN_CACHE,
    "prefill_chunk_size": "the prompt runs in one pass, split across the ranks",
    "output_attentions": "attention across ranks never holds the weights",
    "output_hidden_states": "a rank has only those of its own part of the prompt",
    "adapter_names": "weft can check only a model whose rows share their adapters: use set_adapter",
    "token_healing": "it would run the whole prompt on every rank",
    "synced_gpus": "the ranks of a group stop together, and other ranks do not wait for them",
}
_PER_TOKEN = ("attention_mask", "position_ids", "token_type_ids")
_SPLIT = ("input_ids", "inputs_embeds", *_PER_TOKEN)
_CACHES = ("cache", "past_key_values", "cache_params")
_SET_BY_WEFT = (*_CACHES, "cache_position", "use_cache", "logits_to_keep")
_CACHE_FIELD = dataclasses.fields(GenerateDecoderOnlyOutput)[-1].name

# Two threads' generations would mix their collectives.
_locks: WeakKeyDictionary[weft.Group, threading.RLock] = WeakKeyDictionary()


def _setting(model: Any, kwargs: dict[str, Any], name: str) -> Any:
    given = getattr(kwargs.get("generation_config"), name, None)
    return kwargs.get(
        name, getattr(model.generation_config, name, None) if given is None else given
    )


def _check_call(model: Any, kwargs: dict[str, Any]) -> None:
    name = type(model).__name__
    if not hasattr(model, "generate") or not hasattr(model, "generation_config"):
        hint = ": pass its module" if hasattr(model, "module") else ""
        raise ValueError(
            f"model is a {name}, but must be a causal language model of transformers{hint}"
        )
    ids = kwargs.get("input_ids")
    if not isinstance(ids, Tensor | None):
        raise ValueError(f"input_ids is a {type(ids).__name__}, but must be a tensor")
    if ids is not None and ids.ndim != 2:
        raise ValueError(f"input_ids has shape {list(ids.shape)}, but must be [batch, tokens]")
    if model.config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder model, but must be a decoder alone")
    if data_parallel.gathering_group(model) is not None:
        raise ValueError(f"{name} is sharded by FSDP2, but every rank must hold all weights")
    if scope.current() is not None:
        raise ValueError("it was called inside `with cp:`, but splits the prompt by itself")
    check_adapter(model, is_split=True, ranks=2)
    for key, reason in _REFUSED.items():
        if (value := _setting(model, kwargs, key)) is not None and value is not False:
            raise ValueError(f"{key} is set, but {reason}")
    given = getattr(kwargs.get("generation_config"), "cache_implementation", None)
    if (kind := kwargs.get("cache_implementation", given)) not in (None, "dynamic", "hybrid"):
        raise ValueError(f"cache_implementation is {kind!r}, but {_OWN_CACHE}")
    if (beams := _setting(model, kwargs, "num_beams") or 1) > 1:
        raise ValueError(f"num_beams is {beams}, but beam search does not work: {_ONLY_SAMPLING}")


def _for_transformers(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """It would allocate a static cache, and does not give a caller's loop the tokenizer."""
    changes: dict[str, Any] = {}
    if _setting(model, kwargs, "cache_implementation") is not None:
        changes["cache_implementation"] = None
    if (strings := _setting(model, kwargs, "stop_strings")) and kwargs.get("tokenizer") is not None:
        criteria = StoppingCriteriaList(kwargs.get("stopping_criteria") or ())
        criteria.append(StopStringCriteria(kwargs["tokenizer"], strings))
        changes |= {"stop_strings": None, "stopping_criteria": criteria}
    return kwargs | changes


def _is_given(value: object) -> bool:
    """For text alone, a multimodal model gets an empty dictionary of encoders' outputs."""
    return value is not None and not (isinstance(value, dict) and not value)


def _read_prompt(model: Any, ids: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the model's first call."""
    prompt = {
        key: each for key, each in given.items() if _is_given(each) and key not in _SET_BY_WEFT
    }
    if "inputs_embeds" not in prompt:
        prompt["input_ids"] = ids
    for key, value in prompt.items():
        if key not in _SPLIT and not isinstance(value, bool | int | float | str):
            raise ValueError(f"{key} is given, which weft cannot split across ranks")
    tokens = _batch.tokens_of(prompt)
    if tokens.ndim < 2 or 0 in tokens.shape:
        raise ValueError(f"the prompt has shape {list(tokens.shape)}, but must be [batch, tokens]")
    mask = prompt.setdefault("attention_mask", ids.new_ones(tokens.shape[:2]))
    if len(padded := (mask[:, -1] == 0).nonzero()):
        raise ValueError(
            f"attention_mask ends in padding in row {int(padded[0])}, but padding must be on the "
            'left: give the tokenizer padding_side="left"'
        )
    if "position_ids" in prompt:  # for text, a multimodal model repeats them for each axis
        positions = prompt["position_ids"]
        of_text = positions[0] if positions.ndim == 3 else positions
        prompt["position_ids"] = of_text.expand_as(mask)
    return {k: v.to(model.device) if isinstance(v, Tensor) else v for k, v in prompt.items()}


def _restart_length(model: Any) -> int | None:
    """Past this length Phi-3's rotary embedding changes for all keys, so it runs them again."""
    name = "original_max_position_embeddings"
    code = inspect.unwrap(type(model).prepare_inputs_for_generation).__code__
    return getattr(model.config, name, None) if name in code.co_names else None


class _Generation:
    """The tokens so far, and the model's arguments for them."""

    def __init__(self, model: Any, group: weft.Group, prompt: dict[str, Any], new: int) -> None:
        self._prompt, self._length = prompt, prompt["attention_mask"].shape[1]
        self._restart_length = _restart_length(model) if "input_ids" in prompt else None
        _decodable.check(model, group, self._length + new)
        self.decoder = Decoder(model, group, self._length + new)

    def _of_new_tokens(self, ids: Tensor, first: int, end: int) -> dict[str, Any]:
        """Those from `first` to before `end`, which are the last of `ids`."""
        mask, count = self._prompt["attention_mask"], end - first
        arguments = {
            key: each for key, each in self._prompt.items() if not isinstance(each, Tensor)
        }
        for key in filter(self._prompt.__contains__, _PER_TOKEN):
            arguments[key] = self._prompt[key][:, -1:].expand(-1, count)
        if "position_ids" in arguments:
            steps = torch.arange(first + 1, end + 1, device=mask.device)
            arguments["position_ids"] = arguments["position_ids"] + steps
        return arguments | {"input_ids": ids[:, -count:].to(mask.device).contiguous()}

    def logits(self, ids: Tensor, new: int) -> Tensor:
        """A collective. `ids` end in `new` tokens after the prompt."""
        if new == 0:
            return self.decoder.prefill(self._prompt)
        if self._length + new - 1 != self._restart_length:
            return self.decoder.step(self._of_new_tokens(ids, new - 1, new))
        whole = self._of_new_tokens(ids, 0, new)
        for key in (key for key, each in self._prompt.items() if isinstance(each, Tensor)):
            whole[key] = torch.cat([self._prompt[key], whole[key]], 1)
        return self.decoder.prefill(whole)


class _Loop:
    """transformers' `custom_generate`. All ranks process the logits, and rank 0 decides."""

    def __init__(self, group: weft.Group, streamer: Any) -> None:
        self._group, self._streamer = group, streamer
        self._groups = [group]  # those that take the same tokens
        self.has_run = False

    def _of_rank_0(self, tensor: Tensor) -> Tensor:
        on_host = tensor.cpu()
        for group in self._groups:
            group.broadcast(on_host)
        return on_host.to(tensor.device)

    def _stream(self, tokens: Tensor) -> None:
        if self._streamer is not None:
            self._streamer.put(tokens.cpu())

    def _begin(self, model: Any, ids: Tensor, config: Any, given: dict[str, Any]) -> _Generation:
        with self._group._refusing("generate"):
            if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
                raise ValueError(f"the settings ask for {mode}, but {_ONLY_SAMPLING}")
            prompt = _read_prompt(model, ids, given)
        self._groups += _agreement.tensor_parallel_groups(model)
        for group in self._groups:
            _agreement.compare_call(group, prompt, config)
        _agreement.compare_models(self._group, model)
        return _Generation(model, self._group, prompt, config.max_length - ids.shape[1])

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        self.has_run, config, ids = True, generation_config, input_ids
        generation = self._begin(model, ids, config, model_kwargs)
        pads = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
        is_done = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
        scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._stream(ids)
        while not is_done.all():
            raw = generation.logits(ids, ids.shape[1] - input_ids.shape[1])
            raw = raw.to(ids.device, torch.float32, copy=True)
            processed = logits_processor(ids, raw)
            scores = None if scores is None else (*scores, processed)
            logits = None if logits is None else (*logits, raw)
            if config.do_sample:
                tokens = torch.multinomial(processed.softmax(-1), 1)[:, 0]
            else:
                tokens = processed.argmax(-1)
            if pads:
                tokens = tokens.where(~is_done, config._pad_token_tensor.to(ids.device))
            tokens = self._of_rank_0(tokens)
            ids = torch.cat([ids, tokens[:, None]], 1)
            self._stream(tokens)
            is_done = self._of_rank_0(is_done | stopping_criteria(ids, scores))
        if not config.return_dict_in_generate:
            return ids
        cache: dict[str, Any] = {_CACHE_FIELD: generation.decoder.cache}
        return GenerateDecoderOnlyOutput(sequences=ids, scores=scores, logits=logits, **cache)


def _run(model: Any, loop: _Loop, group: weft.Group, kwargs: dict[str, Any]) -> Any:
    with group._refusing("generate"):
        _check_call(model, kwargs)
        kwargs = _for_transformers(model, kwargs)
    try:
        with generating(model):
            result = model.generate(**kwargs | {"custom_generate": loop})
    except weft.Error:
        raise
    except BaseException as error:
        # The other ranks wait in a collective, or will. This rank's own error says most.
        with contextlib.suppress(weft.Error):
            group.refuse("generate", f"{type(error).__name__}: {error}")
        raise
    if not loop.has_run:
        group.refuse("generate", f"{type(model).__name__} has a generate method of its own")
    return result


def generate(
    model: Any, input_ids: Tensor | None = None, group: AnyGroup = None, **kwargs: Any
) -> Any:
    """A collective: `model.generate(input_ids, **kwargs)`, with the prompt and its cache split.

    All ranks of `group` hold the same weights, pass the same whole prompt, and get the same tokens.
    Where they could differ, as in sampling, rank 0 decides. The model runs in evaluation mode.
    """
    ranks, streamer = weft_group(group), kwargs.pop("streamer", None)
    kwargs |= {} if input_ids is None else {"input_ids": input_ids}
    try:
        with _locks.setdefault(ranks, threading.RLock()):
            return _run(model, _Loop(ranks, streamer), ranks, kwargs)
    finally:
        if streamer is not None:  # also after an error, since another thread may wait for it
            streamer.end()
