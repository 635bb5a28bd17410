"""A step under a policy gives the results and the state of one without, or names the cause."""

import collections
import functools
import gc
import itertools
import os
import random
import types
import weakref

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from models import VOCABULARY, small_model
from peaks import alone
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import weft
from weft.torch import auto_recompute
from weft.torch._recompute import checksum, saved
from weft.torch._recompute.checkpointing import Recomputed

LARGE = 8192  # elements of a tensor that is not copied until it is known to change
SCALE, LOSSES = 1.0, []


class Block(nn.Module):
    """`middle(self, hidden)` is what a scenario adds to it."""

    def __init__(self, middle=None, **attributes):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(8, 32), nn.Linear(32, 8), middle
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *extra):
        hidden = self.up(x)
        hidden = self.middle(self, hidden, *extra) if self.middle else hidden
        return x + self.down(hidden.sin())


class Step:
    """Makes blocks that follow `action`, or None for no policy."""

    def __init__(self, action):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        self.action, self.modules = action, nn.ModuleList()
        self.x = torch.randn(16, 8, requires_grad=True)

    def add(self, module):
        if self.action:
            Recomputed(f"layers.{len(self.modules)}", module, self.action, 99).attach()
        self.modules.append(module)
        return module

    def block(self, middle=None, **attributes):
        return self.add(Block(middle, **attributes))

    def loss(self, block, *extra):
        return block(self.x * 1, *extra).float().square().mean()

    def outcome(self, scenario):
        observed = scenario(self)
        tensors = [self.x.grad, *(each.grad for each in self.modules.parameters())]
        assert self.x.grad is not None
        tensors += [*self.modules.state_dict().values(), torch.rand(1)]
        values = [None if each is None else each.tolist() for each in tensors]
        return values, observed, random.random(), np.random.rand()


def check_same_as_plain(scenarios):
    assert scenarios
    for scenario in scenarios:
        want = Step(None).outcome(scenario)
        for action in ("recompute", "keep_products"):
            print(scenario.__name__, action)
            assert Step(action).outcome(scenario) == want


CHANGES, EFFECTS, USES = [], [], []


# State that changes between the two runs.


@CHANGES.append
def hooks_come_and_go(step):
    block = step.block()
    with (
        block.up.register_forward_hook(lambda _m, _a, out: out + 1),
        block.up.register_forward_hook(lambda _m, _a, _k, out: out.tanh(), with_kwargs=True),
        block.down.register_forward_pre_hook(lambda _m, a, k: ((a[0] ** 2,), k), with_kwargs=True),
        register_module_forward_hook(lambda _m, _a, _k, out: out * 2, with_kwargs=True),
        register_module_forward_pre_hook(lambda _m, args: args[0] + 1),
    ):
        loss = step.loss(block)
    with (
        block.up.register_forward_pre_hook(lambda _m, args: args[0] * 3),
        register_module_forward_hook(lambda _m, _a, out: out - 1),
    ):
        (loss + step.loss(block)).backward()


@CHANGES.append
def attributes_at_any_depth(step):
    def middle(self, hidden):
        hidden = hidden * self.scale + self.shifts[0] + self.options["a"]["b"] + self.config.shift
        return self.drop(self.act(hidden + self.table + float(self.array[0])))

    block = step.block(middle, scale=1.0, shifts=[1.0], options={"a": {"b": 1}}, act=nn.Tanh())
    block.config, block.drop = types.SimpleNamespace(shift=1), nn.Dropout()
    block.table, block.array = torch.ones(32), np.ones(2)
    loss = step.loss(block)
    block.scale = block.shifts[0] = block.options["a"]["b"] = block.config.shift = 2
    block.table.data[5] = block.array[0] = 3
    block.act = nn.ELU()
    block.eval()
    (loss + step.loss(block)).backward()


@CHANGES.append
def weights_swapped_frozen_and_pruned(step):
    block = step.block(lambda self, hidden: hidden + self.shift, shift=nn.Buffer(torch.ones(32)))
    parametrize.register_parametrization(block.up, "weight", nn.Tanh())
    others = {name: 2 * each for name, each in block.state_dict(keep_vars=True).items()}
    loss = torch.func.functional_call(block, others, step.x).square().mean()
    block.up.requires_grad_(False)
    loss = loss + step.loss(block)
    block.up.requires_grad_(True)
    with torch.no_grad():
        block.up.bias.add_(1)
    prune.random_unstructured(block.down, "weight", 0.5)
    with parametrize.cached():
        loss = loss + step.loss(block) + step.loss(block)
    loss.backward()


@CHANGES.append
def forward_is_replaced(step):
    class Act(nn.Module):
        slope = 1

        def forward(self, x):
            return x * self.slope

    block = step.block(lambda self, hidden: self.act(hidden), act=Act())
    block.up.forward = lambda x, inner=block.up.forward: inner(x).cos()
    loss = step.loss(block)
    del block.up.forward
    Act.slope, Act.forward = 2, lambda _, x: x.exp()
    loss.backward()


@CHANGES.append
def globals_and_closures(step):
    global SCALE
    SCALE, shift = 1.0, 1.0
    loss = step.loss(step.block(lambda _, hidden: hidden * SCALE + shift))
    SCALE, shift = 2.0, 2.0
    loss.backward()


@CHANGES.append
def arguments_change_later(step):
    def middle(_, hidden, scales, options, offset):
        options.calls += 1
        return hidden * scales.pop() + options.shift + offset

    scales, options, offset = [1, 2], types.SimpleNamespace(shift=1, calls=0), torch.ones(32)
    loss = step.loss(step.block(middle), scales, options, offset)
    options.shift, scales[0] = 5, 7
    offset += 1
    loss.backward()
    return scales, options


class Shifting(TorchFunctionMode):
    shift, calls = 1, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += function is F.linear
        result = function(*args, **(kwargs or {}))
        return result + self.shift if function is F.linear else result


class Rounding(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls += operator is torch.ops.aten.addmm.default
        result = operator(*args, **(kwargs or {}))
        return result.round() if operator is torch.ops.aten.addmm.default else result


@CHANGES.append
def modes(step):
    block = step.block()
    with Shifting() as first, Rounding() as second:
        loss = step.loss(block)
    first.shift = 3
    loss.backward()
    loss = step.loss(block)
    with Shifting(), Rounding():
        loss.backward()
    with Shifting(), Rounding():
        step.loss(block).backward()
    with FlopCounterMode(display=False) as counter:
        loss = step.loss(block)
    loss.backward()
    return first.calls, second.calls, counter.get_total_flops()


@CHANGES.append
def autocast(step):
    block = step.block()
    with torch.autocast("cpu"):
        loss = step.loss(block) + step.loss(block)  # the second finds the weights cast
    loss.backward()
    loss = step.loss(block)
    with torch.autocast("cpu"):
        loss.backward()


@CHANGES.append
def settings(step):
    def middle(_, hidden):
        heads = (hidden + (torch.ones(32) / 3).float()).view(1, 2, 16, 16)
        scale = 2 if torch.get_float32_matmul_precision() == "high" else 1
        return F.scaled_dot_product_attention(heads, heads, heads).reshape(16, 32) * scale

    block = step.block(middle)
    torch.set_default_dtype(torch.bfloat16)
    torch.set_float32_matmul_precision("high")
    with sdpa_kernel(SDPBackend.MATH):
        loss = step.loss(block)
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision("highest")
    with torch.device("meta"):
        loss.backward(torch.ones((), device="cpu"))
    return torch.get_default_dtype(), torch.get_float32_matmul_precision()


@alone
def test_a_second_run_finds_what_the_first_found():
    check_same_as_plain(CHANGES)


# Side effects.


@EFFECTS.append
def counters_and_collections(step):
    def middle(self, hidden):
        self.calls += 1
        self.history.append(hidden.sum().item())
        self.sizes[len(hidden)] += 1
        self.array += 1
        self.last = hidden
        self.cache.setdefault("table", torch.rand(32))
        return hidden * self.calls + self.cache["table"]

    block = step.block(middle, calls=0, history=[], sizes=collections.Counter(), cache={})
    block.array = np.zeros(2)
    loss = step.loss(block) + step.loss(block)
    last = block.last
    loss.backward(retain_graph=True)
    loss.backward()
    return block.calls, block.history, block.sizes, list(block.array), block.last is last


@EFFECTS.append
def tensors_that_change_in_place(step):
    def middle(self, hidden):
        self.small += hidden.detach().sum(0)
        self.inside[0].data.add_(1)
        self.large[:32] += 1
        self.up.bias.data.mul_(0.5)
        return self.norm(hidden + self.small + self.inside[0])

    block = step.block(middle, small=torch.zeros(32), inside=(torch.zeros(32),))
    block.large, block.norm = torch.zeros(LARGE), nn.BatchNorm1d(32)
    (step.loss(block) + step.loss(block)).backward()
    return block.small.tolist(), block.inside[0].tolist(), block.large.tolist()


@EFFECTS.append
def losses_on_the_side(step):
    def middle(self, hidden):
        LOSSES.append(hidden.square().mean())
        self.total += hidden.cos().mean()
        return hidden

    LOSSES.clear()
    total = torch.zeros(())
    blocks = [step.block(middle, total=total) for _ in "ab"]
    loss = sum(map(step.loss, blocks)) + sum(LOSSES)
    loss.backward(retain_graph=True)
    total.backward()
    return len(LOSSES), total.item()


class Ledger:
    entries = 0

    @torch.no_grad()
    def note(self):
        self.add_entry()

    @classmethod
    def add_entry(cls):
        cls.entries += 1
        LOSSES.append(None)


@EFFECTS.append
def through_a_helpers_methods(step):
    LOSSES.clear()
    Ledger.entries = 0
    step.loss(step.block(lambda self, h: self.ledger.note() or h, ledger=Ledger())).backward()
    return Ledger.entries, len(LOSSES)


class Recorder:
    def __init__(self):
        self.means = []

    def record(self, _module, _args, out):
        self.means.append(out.mean().item())


@EFFECTS.append
def hooks_that_record(step):
    def add_up(total, _module, _args, out):
        total.add_(out.detach().sum())

    def count(*_):
        nonlocal calls
        calls += 1

    block, recorder, outputs, total, calls = step.block(), Recorder(), [], torch.zeros(()), 0
    for hook in (recorder.record, functools.partial(add_up, total), count):
        block.up.register_forward_hook(hook)
    with register_module_forward_hook(lambda _m, _a, out: outputs.append(out)):
        step.loss(block).backward()
    return recorder.means, total.item(), calls, len(outputs)


@EFFECTS.append
def hooks_on_tensors(step):
    def halve_gradients(module, args):
        for each in (args[0], module.weight):
            each.register_hook(lambda grad: grad / 2)

    block = step.block()
    block.up.register_forward_pre_hook(halve_gradients)
    step.loss(block).backward()


@EFFECTS.append
def random_numbers(step):
    def middle(self, hidden):
        own, python, numpy = self.generators
        noise = torch.rand(32, generator=own) + python.random() + numpy.random()
        return F.dropout(hidden + noise + random.random() + np.random.rand())

    generators = [torch.Generator(), random.Random(0), np.random.default_rng(0)]
    block = step.block(middle, generators=generators)
    for _ in range(2):
        (step.loss(block) + step.loss(block)).backward()


@alone
def test_a_second_run_repeats_no_side_effect():
    check_same_as_plain(EFFECTS)


# What must be neither wrong nor refused.


@USES.append
def kernels_that_fill_what_they_saved(step):
    for inplace in (False, True):
        step.loss(step.add(nn.Sequential(nn.Linear(8, 64), nn.RReLU(inplace=inplace)))).backward()


@USES.append
def kernels_with_workspaces(step):
    def middle(self, hidden):
        bags = self.bag(torch.arange(16)[:, None].expand(16, 2))
        hidden = self.lstm((hidden + bags)[:, None])[0]
        loss = F.ctc_loss(hidden.log_softmax(-1), torch.tensor([[1, 2, 3]]), (9,), (2,))
        return hidden[:, 0] + loss

    block = step.block(middle, lstm=nn.LSTM(32, 32), bag=nn.EmbeddingBag(16, 32))
    loss = step.loss(block)
    [torch.rand(size) for size in range(1, 5000, 7)]  # what the next workspace will find
    loss.backward()


@USES.append
def gradients_of_gradients(step):
    def middle(_, hidden):
        return torch.autograd.grad(hidden.sin().sum(), hidden, create_graph=True)[0]

    for block in (step.block(), step.block(middle)):
        (grad,) = torch.autograd.grad(step.loss(block), step.x, create_graph=True)
        grad.square().sum().backward()


@USES.append
def other_checkpoints_and_offloading(step):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    inner = functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)
    block = step.block(lambda _, hidden: inner(lambda h: (h @ h.T @ h).sin(), hidden))
    step.loss(block).backward()
    for reentrant in (False, True):
        checkpoint(block, step.x, use_reentrant=reentrant).square().mean().backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.clone()], lambda box: box[0]):
        loss = step.loss(step.block())
    loss.backward()


@USES.append
def tensors_of_other_kinds(step):
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            dtypes = (torch.bool, torch.uint16, torch.float8_e4m3fn, torch.cfloat, torch.half)
            others = [x.repeat(5, 1).abs().to(each) for each in dtypes]
            ctx.save_for_backward(x[:0], x.sum(), x / 0, x.T.expand(9, -1, -1), *others)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[1]

    def middle(self, hidden, sparse):
        return Saving.apply(torch.sparse.mm(self.sparse * 2, torch.sparse.mm(sparse, hidden)))

    with torch.inference_mode():
        unused = torch.ones(2), torch.ones(2, device="meta"), np.random.rand, np.random.default_rng
    block = step.block(middle, sparse=torch.eye(16).to_sparse(), unused=unused)
    step.loss(block, torch.eye(16).to_sparse()).backward()


@USES.append
def a_product_is_overwritten(step):
    step.loss(step.block(lambda _, hidden: hidden.mul_(2))).backward()


@USES.append
def adapters(step):
    configs = (
        peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        for _ in "ab"
    )
    model = peft.get_peft_model(small_model(), next(configs), "first")
    model.add_adapter("second", next(configs))
    for layer in model.base_model.model.model.layers:
        step.add(layer)
    ids = torch.randint(VOCABULARY, (1, 16))

    def loss():
        return model(inputs_embeds=step.x.repeat(1, 1, 8), labels=ids).loss

    total = loss()
    with model.disable_adapter():
        total = total + loss()
    model.set_adapter("second")
    total = total + loss()
    model.config._attn_implementation = "eager"
    total.backward()


@alone
def test_unusual_steps():
    check_same_as_plain(USES)


@alone
def test_wefts_own_hooks_and_modes_are_not_replayed():
    calls, step = [], Step("recompute")
    hook = eval("lambda *_: note(1)", {"__name__": "weft.guard", "note": calls.append})
    mode = type("Guard", (TorchFunctionMode,), {"__module__": "weft.guard"})
    mode.__torch_function__ = lambda _, f, _t, args=(), kwargs=None: hook() or f(*args)
    block = step.block()
    with register_module_forward_hook(hook), block.up.register_forward_hook(hook), mode():
        loss = step.loss(block)
    calls.clear()
    loss.backward()
    assert not calls


@alone
def test_a_graph_that_is_dropped_is_freed():
    """Python's collector cannot see a cycle that leads through an autograd graph."""
    gc.disable()
    step, model = Step("keep_products"), small_model()
    layer = step.add(model.model.layers[0])
    outputs = []
    with layer.mlp.register_forward_hook(lambda _m, _a, out, kept=outputs: kept.append(out)):
        result = model(torch.randint(VOCABULARY, (1, 16)), use_cache=True)
    alive = [weakref.ref(each) for each in (outputs[0], result.past_key_values)]
    del outputs, result
    assert [each() for each in alive] == [None, None]


@alone
def test_the_compiler_may_take_a_part_or_give_up():
    def middle(self, hidden):
        self.calls += 1
        torch._dynamo.graph_break()
        return hidden * self.calls

    def gives_up(step):
        block = step.block(middle, calls=0)
        if step.action:
            block.compile(backend="eager")
        step.loss(block).backward()
        return block.calls

    def takes_a_part(step):
        config = types.SimpleNamespace(scale=2)
        inner = Block(lambda self, hidden: hidden * self.config.scale, config=config)
        inner.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        outer = step.add(nn.Sequential(nn.Linear(8, 8), inner))
        graphs = []
        torch._dynamo.reset()
        for _ in range(3):
            step.loss(outer).backward()
        return len(graphs)

    check_same_as_plain([gives_up, takes_a_part])


# What cannot be restored.


def hidden_change(step, middle):
    numbers = itertools.count(1)
    step.loss(step.block(lambda _, hidden: middle(hidden, next(numbers)))).backward()


def with_one_element(hidden, number):
    return hidden + F.pad(torch.full((1, 1), number / 100), (3, 28, 2, 13))


def among_many(hidden, number):
    """In a tensor of which a checksum takes only samples."""
    return 0 * (hidden.repeat(256, 1) * number).sin().sum() + hidden


def last_of_all(step):
    class Shuffle(nn.Module):
        def forward(self, x):
            return x[torch.from_numpy(np.random.default_rng(list(os.urandom(8))).permutation(16))]

    step.loss(step.add(Shuffle())).backward()


def weight_changes(step, write):
    block = step.add(nn.Sequential(nn.Linear(8, LARGE), nn.Tanh()))
    loss = step.loss(block)
    with torch.no_grad():
        write(block[0])
    loss.backward()


def input_changes(step):
    x = step.x * 1
    loss = step.block()(x).sum()
    x.add_(1)
    loss.backward()


def written_unseen(step):
    block = step.block(lambda self, hidden: hidden + next(self.adding), total=torch.zeros(()))
    block.adding = map(block.total.add_, itertools.repeat(1))
    step.loss(block).backward()


REFUSALS = [
    (functools.partial(hidden_change, middle=torch.mul), "other values .* an iterator"),
    (functools.partial(hidden_change, middle=with_one_element), "other values"),
    (functools.partial(hidden_change, middle=lambda h, n: h.roll(n, 0)), "other values"),
    (functools.partial(hidden_change, middle=lambda h, n: h / (2 - n)), "other values"),
    (functools.partial(hidden_change, middle=lambda h, n: h.cos() if n == 1 else h), "other tens"),
    (functools.partial(hidden_change, middle=lambda h, n: [h, h][n]), "failed with IndexError"),
    (functools.partial(hidden_change, middle=lambda h, _: h.exp().add_(1)), "ExpBackward0 had"),
    (functools.partial(hidden_change, middle=among_many), "other values"),
    (last_of_all, "gave IndexBackward0 other values"),
    (functools.partial(weight_changes, write=lambda m: m.bias.add_(1)), "0.0.bias changed in"),
    (functools.partial(weight_changes, write=lambda m: m.weight.mul_(1)), "0.0.weight changed in"),
    (functools.partial(weight_changes, write=lambda m: m.bias.data[-9:].add_(1)), "other values"),
    (input_changes, "an argument has changed in place"),
    (written_unseen, "changed layers.0.total again"),
]


@alone
def test_what_cannot_be_restored_is_refused():
    for scenario, message in REFUSALS:
        with pytest.raises(
            weft.InvalidArgumentError, match=rf"^recomputing layers.0 \(.*{message}"
        ):
            scenario(Step("recompute"))


@alone
def test_an_accelerators_checks_wait_for_the_end_and_allow_for_rounding(monkeypatch):
    for module in (checksum, saved):
        monkeypatch.setattr(module, "is_on_cpu", lambda _: False)
    hidden_change(Step("recompute"), lambda hidden, number: hidden * (1 + number / 1000))
    with pytest.raises(weft.InvalidArgumentError, match="layers.0 .* other values"):
        hidden_change(step := Step("recompute"), torch.mul)
    assert step.x.grad is not None


@alone
def test_planning_leaves_nothing_behind_and_learns_what_changes(tmp_path):
    def middle(self, hidden):
        self.calls += 1
        self.history.append(self.calls)
        self.codebook.data[-32:] += hidden.detach().mean(0)
        self.average.mul_(0.9).add_(hidden.detach().mean())
        if self.late is None:
            self.late = torch.zeros(LARGE)
        return hidden + self.codebook[-32:] + self.average[:32] + self.late.add_(1)[:32]

    def two_steps(plan):
        Step(None)
        blocks = [Block(middle, calls=0, history=[]) for _ in range(4)]
        model, x, recorder = nn.Sequential(*blocks), torch.randn(4096, 8), Recorder()
        for block in blocks:
            block.codebook, block.average = torch.zeros(LARGE), nn.Buffer(torch.zeros(LARGE))
            block.register_buffer("late", None)
            block.up.register_forward_hook(recorder.record)

        def step():
            model(x).square().mean().backward()

        assert plan is None or plan(model, step).actions
        step()
        step()
        tensors = [each.grad for each in model.parameters()]
        tensors += [each for block in blocks for each in (block.codebook, block.average)]
        return [each.tolist() for each in tensors], recorder.means, [b.history for b in blocks]

    def planned(model, step):
        loose = auto_recompute(model, step, "1 GiB")
        policy = auto_recompute(model, step, 0.7 * loose.measured_peak_bytes)
        policy.save(tmp_path / "policy.json")
        return policy

    def loaded(model, _step):
        return weft.torch.RecomputePolicy.load(tmp_path / "policy.json", model)

    assert two_steps(planned) == two_steps(loaded) == two_steps(None)


@alone
def test_a_tensor_and_its_conjugate_have_a_checksum_each():
    def middle(_, hidden):
        z = torch.complex(hidden, hidden.cos())
        return (z.sin() + z.conj().sin()).real

    def scenario(step):
        step.loss(step.block(middle)).backward()

    assert Step("recompute").outcome(scenario) == Step(None).outcome(scenario)
