"""Gated delta nets on packed rows: nothing leaks, each scan is the plain recurrence, and a wrong kernel is left out.

test_blocks.py has the loss and the gradients of each family under each setting.
"""

import weakref

import multimodal
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from jobs import launch
from test_blocks import assert_as_stock
from test_packing import steps
from torch.nn.functional import conv1d, normalize, silu
from torch.utils._python_dispatch import TorchDispatchMode

from fa2_recipes import dpo, kto, reward, sft
from fa2_recipes.attention import delta
from fa2_recipes.attention.layout import Layout
from fa2_recipes.attention.tree import Tree
from fa2_recipes.batching.packing import Packed, packed_length
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.batching.steps import row_of
from fa2_recipes.execution import delta_nets, route
from fa2_recipes.execution.footprint import Saving

pytest.importorskip("triton")
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface
from trl.kernels import tree_gated_delta_rule

from fa2_recipes.fused import attending, delta_kernels, delta_rule, sizes
from fa2_recipes.ops import short_conv, short_conv_input

FAMILY = "qwen3_5_text"
CPU, ON_GPU = torch.device("cpu"), torch.cuda.is_available()
HEADS = delta.Heads(keys=1, values=2, key_size=16, value_size=32)
# The last layer's delta net gives the scored tokens alone.
THREE_LAYERS = dict(num_hidden_layers=3, layer_types=None, full_attention_interval=2)


@pytest.fixture
def interpreted(monkeypatch):
    """Lets TRL's kernels run in Triton's interpreter, which cannot time them and counts loops in Python's integers."""

    class Step(int):
        def to(self, _dtype):
            return int(self)

    if ON_GPU:
        pytest.skip("the kernels take half precision on a GPU")
    monkeypatch.setattr(tree_gated_delta_rule, "range", lambda *ends: map(Step, range(*ends)), raising=False)
    for kernel in vars(tree_gated_delta_rule).values():
        for tuner in (kernel, getattr(kernel, "fn", None)):
            if isinstance(tuner, Autotuner):
                monkeypatch.setattr(tuner, "configs", tuner.configs[:1])


def take_kernels(monkeypatch, scan):
    """The self-check then finds a machine that has kernels, and they compute `scan`."""
    monkeypatch.setattr(delta_nets, "_machine_obstacle", lambda _: None)
    monkeypatch.setattr(delta_kernels, "scan", scan)


def token_by_token(qkv, weight, decay, beta):
    """One sequence, by the definition of the gated delta rule."""
    mixed = silu(conv1d(qkv.T, weight, padding=weight.size(2) - 1, groups=len(weight))[:, : len(qkv)]).T
    query, key, value = HEADS.split(mixed)
    query, key = (normalize(one, dim=2).repeat_interleave(HEADS.values // HEADS.keys, 1) for one in (query, key))
    state, outputs = qkv.new_zeros(HEADS.values, HEADS.key_size, HEADS.value_size), []
    for q, k, v, g, b in zip(query, key, value, decay, beta, strict=True):
        state = state * g.exp()[:, None, None]
        state = state + torch.einsum("h,hk,hv->hkv", b, k, v - torch.einsum("hk,hkv->hv", k, state))
        outputs.append(torch.einsum("hk,hkv->hv", q, state) * HEADS.key_size**-0.5)
    return torch.stack(outputs)


def assert_as_each_sequence_alone(scan, layout):
    tokens = sum(layout.query_lengths)
    inputs, d_out = delta_nets.probe_inputs(HEADS, 4, tokens, torch.float32)
    qkv, weight, decay, beta = inputs = [one.to(layout.device).requires_grad_() for one in inputs]
    sequences = layout.gather(torch.arange(tokens, device=layout.device)).split(layout.key_lengths)
    alone = [
        token_by_token(qkv[places], weight, decay[places], beta[places])[-own:]
        for places, own in zip(sequences, layout.query_lengths, strict=True)
    ]
    found, wanted = (
        (out, *torch.autograd.grad(out, inputs, d_out.to(layout.device)))
        for out in (scan(*inputs, HEADS, layout), torch.cat(alone))
    )
    for ours, theirs in zip(found, wanted, strict=True):
        assert torch.allclose(ours, theirs, atol=1e-4 * float(theirs.detach().abs().max()) + 1e-8)


@given(steps)
@settings(max_examples=25)
def test_the_pytorch_scan_takes_each_sequence_alone(rows):
    assert_as_each_sequence_alone(delta.reference, Packed(rows, CPU).layout)


@pytest.mark.parametrize("most_tokens", [2048, 100])
def test_the_pytorch_scan_over_many_chunks_and_calls(monkeypatch, most_tokens):
    monkeypatch.setattr(delta, "_MOST_TOKENS", most_tokens)
    assert_as_each_sequence_alone(delta.reference, delta_nets.probe())


def test_the_probe_branches_where_the_kernels_could_go_wrong():
    tree = Tree(delta_nets.probe())
    is_parent, is_long = np.isin(range(len(tree.parents)), tree.parents), tree.lengths > delta.CHUNK

    assert (is_long & is_parent & (tree.parents >= 0)).any() and (is_long & ~is_parent & (tree.parents >= 0)).any()
    assert (is_parent & (tree.lengths < 3)).any() and (tree.parents < 0).sum() > 1


@pytest.mark.slow
def test_the_kernels_take_each_sequence_alone(interpreted, monkeypatch):
    monkeypatch.setattr(delta_kernels, "_MOST_SEGMENTS", 2)
    assert_as_each_sequence_alone(delta_kernels.scan, delta_nets.probe())
    assert_as_each_sequence_alone(delta_kernels.scan, Layout([5, 1], [np.arange(5), np.array([5])], CPU))


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    @property
    def now(self):
        return sum(self.live.values())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view and not any(result is one for one in args):
            self.live[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, self.now)
        return result


@pytest.fixture
def unlaunched(monkeypatch):
    """The kernels' callers make their tensors, and nothing is computed."""
    for name, kernel in vars(tree_gated_delta_rule).items():
        if isinstance(kernel, KernelInterface):
            monkeypatch.setattr(tree_gated_delta_rule, name, Unlaunched())
    for module, name in ((short_conv, "forward"), (short_conv, "backward"), (short_conv_input, "fill")):
        monkeypatch.setattr(module, name, lambda *_: None)


class Unlaunched:
    def __getitem__(self, _grid):
        return lambda *_, **__: None


@pytest.mark.parametrize("values", [16, 32, 48])
def test_the_plan_counts_what_the_kernels_allocate(unlaunched, values):
    heads, lengths = delta.Heads(16, values, 128, 128), [100, 130, 160, 120]
    layout = Layout(lengths, np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]), CPU)
    shapes = [(510, sum(heads.widths)), (510, values), (510, values), (values,), (values,), (sum(heads.widths), 1, 4)]
    qkv, *narrow, weight = (
        torch.zeros(shape, dtype=torch.bfloat16, requires_grad=at < 3) for at, shape in enumerate(shapes)
    )
    with Allocations() as allocations:
        out = delta_kernels.scan(qkv, weight, *delta.gates(*narrow), heads, layout)
        kept = allocations.now
        torch.autograd.grad(out, [qkv, *narrow[:2]], torch.ones_like(out))
    counted = sizes.delta_scan(heads, sizes.Units(2, 2, 1.0))

    assert 510 * counted[0] == pytest.approx(kept, rel=0.01)
    assert 1 <= 510 * sum(counted) / allocations.peak < 1.15


def test_the_block_keeps_what_it_says(flags_for, model_of, monkeypatch, request):
    forward = tiny.trainer_of(
        sft, **flags_for(sft, model=model_of(FAMILY, full_attention_interval=2, layer_types=None, num_hidden_layers=4))
    ).forward
    request.getfixturevalue("unlaunched")
    monkeypatch.setattr(attending, "attend_with_logsumexp", tiny.attend_with_logsumexp)
    forward.fused.choose_kernels(lambda *_: attending.Kernels("eager", own_backward=True))
    forward.fused.scan, batch, kept = delta_kernels.scan, MicroBatch(forward.workload.worst(2048)), []
    for recomputed in (2, 2, 1, 0):
        forward.recompute(recomputed, forward.footprint.layers, offload=False)
        with forward.running(), Allocations() as allocations:
            scores = forward.scores(forward.model, batch)
        kept.append(allocations.now / batch.packed.input_ids.size(1))
        del scores
    delta_net, attention = (layer.kept - layer.boundary for layer in forward.footprint.parts[:2])

    assert np.diff(kept[1:]).tolist() == pytest.approx([attention, delta_net], rel=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("values", [16, 32, 48])
def test_the_kernels_pass_their_trial_at_the_published_shapes(dtype, values):
    assert delta_nets.trial(delta.Heads(16, values, 128, 128), 4, dtype) is None


@pytest.mark.parametrize("where", [pytest.param("gpu", marks=pytest.mark.gpu) if ON_GPU else "cpu"])
def test_on_hopper_no_kernel_of_the_scan_tunes_itself(monkeypatch, where):
    kernels = {name: one for name, one in vars(tree_gated_delta_rule).items() if not name.startswith("l2norm")}
    wrapped = (tuner for one in kernels.values() for tuner in (one, getattr(one, "fn", None)))
    tuners = [tuner for tuner in wrapped if isinstance(tuner, Autotuner)]
    monkeypatch.setattr(tree_gated_delta_rule, "IS_NVIDIA_HOPPER", True)
    for tuner in tuners:
        monkeypatch.setattr(tuner, "configs", tuner.configs)

    is_tuned, left = delta_rule.skip_tuning(), sum(len(tuner.configs) > 1 for tuner in tuners)
    # Without a GPU, TRL leaves out the settings that need much shared memory.
    assert left <= (0 if ON_GPU else 2) and is_tuned == (not left)


@pytest.mark.parametrize("path", ["fused", pytest.param("packed", marks=pytest.mark.slow)])
def test_a_step_through_the_kernels_is_the_stock_step(flags_for, model_of, interpreted, monkeypatch, path):
    model = model_of(FAMILY, linear_num_key_heads=1, linear_num_value_heads=2)
    trainer = tiny.trainer_of(sft, **flags_for(sft, model=model, method="full"))
    forward = trainer.forward
    forward.delta.obstacle = None
    forward.fuse() if path == "fused" else forward.step_down("for the test")
    # So that the PyTorch scan cannot stand in.
    monkeypatch.delattr(delta, "_mix")

    assert forward.route.path == path
    tiny.assert_same_step(tiny.step_of(trainer, 2), tiny.stock_step_of(trainer, 2))


def group(prompt, answers):
    return [row_of({"prompt_ids": prompt, "completion_ids": answer}) for answer in answers]


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("path", ["fused", "packed"])
def test_changing_one_row_changes_no_other(flags_for, model_of, path, precision):
    trainer = tiny.trainer_of(sft, **flags_for(sft, model=model_of(FAMILY, **THREE_LAYERS), precision=precision))
    forward, rng = trainer.forward, np.random.default_rng(0)
    if path == "packed":
        forward.step_down("for the test")
    assert forward.route.path == path
    assert precision == "fp32" or forward.delta.obstacle is None

    def text(first, length):
        # The first token fixes a row's place in the micro-batch.
        return [first, *rng.integers(3, 300, length - 1).tolist()]

    def scores(rows):
        with forward.running(), forward.autocast(), torch.no_grad():
            return forward.scores(trainer.model, MicroBatch(rows))["log_probs"]

    prompt = text(4, 80)
    rows = group(text(3, 9), [text(3, 9)]) + group(prompt, [text(at, 70) for at in range(3, 9)])
    rows += group(text(5, 2), [text(3, 9)])
    before = scores(rows)
    # The six answers' prompt is there once, but for its last token.
    assert packed_length(rows) == 17 + 79 + 6 * 70 + 10
    for at, changed in ((0, group(text(3, 9), [text(3, 9)])), (1, group(prompt, [text(3, 70)]))):
        after = scores(rows[:at] + changed + rows[at + 1 :])
        assert [not torch.equal(*pair) for pair in zip(before, after, strict=True)] == [one == at for one in range(8)]
    alone = torch.cat([scores([row]) for row in rows[1:7]])
    assert tiny.distance(before[1:7], alone) < (1e-6 if precision == "fp32" else 1e-2)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        (kto, {}),
        pytest.param(reward, dict(method="full"), marks=pytest.mark.slow),
        pytest.param(dpo, dict(lora_target_modules=["in_proj_qkv", "q_proj"], lora_r=5), marks=pytest.mark.slow),
        pytest.param(sft, dict(lora_target_modules=["down_proj"]), marks=pytest.mark.slow),
        pytest.param(dpo, dict(method="lora", lora_modules_to_save=["linear_attn"]), marks=pytest.mark.slow),
        pytest.param(
            sft, dict(method="lora", lora_r=40, lora_modules_to_save=["conv1d", "norm"]), marks=pytest.mark.slow
        ),
    ],
)
def test_other_objectives_and_adapters(flags_for, model_of, recipe, changes):
    assert_as_stock(tiny.trainer_of(recipe, **flags_for(recipe, model=model_of(FAMILY, **THREE_LAYERS), **changes)))


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_the_text_model_of_a_multimodal_checkpoint(flags_for, tmp_path, family):
    model = multimodal.save_model(tmp_path / "model", family)
    assert_as_stock(tiny.trainer_of(dpo, **flags_for(dpo, model=model, trainer_args=["router_aux_loss_coef=0"])))


@pytest.mark.parametrize("family", [FAMILY, pytest.param("qwen3_next", marks=pytest.mark.slow)])
def test_without_triton_the_rows_are_still_packed(flags_for, model_of, monkeypatch, family):
    monkeypatch.setattr(route, "triton_obstacle", lambda: "it is not installed")
    flags = flags_for(sft, model=model_of(family), method="full", trainer_args=["router_aux_loss_coef=0"])
    trainer = tiny.trainer_of(sft, **flags)
    assert trainer.forward.route.path == "packed"
    kept = tiny.step_of(trainer)
    monkeypatch.setattr(type(trainer.forward.plan), "saving", lambda plan, _: Saving(plan.footprint.layers, True))
    recomputed, wanted = tiny.step_of(trainer), tiny.stock_step_of(trainer)

    tiny.assert_same_step(kept, wanted)
    tiny.assert_same_step(recomputed, wanted)


def test_a_run_says_and_records_its_scan(train, model_of, capsys):
    found = train(sft, model=model_of(FAMILY), max_steps=1).record["results"]["execution"]["delta_net"]

    assert found.startswith("transformers' PyTorch scan, on packed rows: the kernels")
    assert f"delta net {found}" in " ".join(capsys.readouterr().err.split())


def raising(*_):
    raise RuntimeError("this Triton is known to be wrong here")


def with_wrong_gradient(at):
    def scan(*inputs):
        inputs = list(inputs)
        inputs[at] = 1.1 * inputs[at] - 0.1 * inputs[at].detach()
        return delta.reference(*inputs)

    return scan


def without_gradient_of_the_state(*inputs):
    """Right but for the backward pass from a segment into its parent."""
    sound = delta._mix
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delta, "checkpoint", lambda _, *args, **__: sound(*args[:5], *(one.detach() for one in args[5:])))
        return delta.reference(*inputs)


def wrong_for_short_rows(qkv, *rest):
    """It passes the trial, and is left to the check of the whole model."""
    return delta.reference(qkv, *rest).roll(int(len(qkv) < 200), 0)


@pytest.mark.parametrize(
    ("scan", "said"),
    [
        (delta.reference, "TRL's Triton kernels: they agree"),
        (raising, "the kernels fail here (this Triton is known to be wrong here)"),
        (with_wrong_gradient(2), "their gradients of the decay are off by 10.0%"),
        (without_gradient_of_the_state, "their gradients of the keys are off"),
        (wrong_for_short_rows, "the kernels failed their self-check, as its scores are off"),
    ],
    ids=["sound", "raising", "decay", "state", "short"],
)
def test_the_self_check_decides_on_the_kernels_alone(flags_for, model_of, monkeypatch, capsys, scan, said):
    is_sound = scan is delta.reference
    take_kernels(monkeypatch, kernels := lambda *inputs: scan(*inputs))
    forward = tiny.trainer_of(sft, **flags_for(sft, model=model_of(FAMILY))).forward

    assert said in " ".join(capsys.readouterr().err.split())
    assert forward.route.path == "fused" and forward.fused.scan is (kernels if is_sound else delta.reference)


@pytest.mark.slow
def test_sharded_delta_nets_train_as_in_one_process(flags_for, model_of, tmp_path):
    cases = {sft: dict(method="full"), dpo: dict(method="qlora")}

    def flags(recipe, name, **more):
        usual = dict(model=model_of(FAMILY), batch_size=9, trainer_args=["adam_epsilon=1e-4"])
        return flags_for(recipe, f"{recipe.__name__}-{name}", **usual | cases[recipe] | more)

    launch(tmp_path, [dict(recipe=one.__name__, flags=flags(one, "many", strategy="fsdp")) for one in cases], 2)
    for recipe in cases:
        many, one = tiny.Finished(tmp_path / f"{recipe.__name__}-many"), tiny.run(recipe, **flags(recipe, "one"))
        assert many.record["results"]["execution"]["path"] == "fused"
        assert many.series("grad_norm") == pytest.approx(one.series("grad_norm"), rel=1e-3)
        assert tiny.distance(many.weights, one.weights) < 1e-3
