"""Each Triton kernel against its PyTorch reference, and each reference's backward pass against autograd.

Without a GPU the kernels run in Triton's interpreter, which has no bf16.
"""

import numpy as np
import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from tiny import attend_with_logsumexp, distance
from torch.nn.functional import conv1d, normalize, silu
from torch.nn.functional import gelu as torch_gelu
from torch.nn.functional import rms_norm as torch_rms_norm

pytest.importorskip("triton")
from fa2_recipes.attention.backends import Options
from fa2_recipes.attention.layout import Layout
from fa2_recipes.attention.tree import Tree
from fa2_recipes.fused import frozen
from fa2_recipes.models.eight_bit import EightBitLinear
from fa2_recipes.ops import (
    attention_backward,
    attention_forward,
    cell_copy,
    fp8,
    glu,
    glu_fp8,
    glu_lora,
    head_gate,
    head_sums,
    log_softmax,
    lora_dropout,
    lora_input,
    lora_output,
    nf4,
    norm_weight,
    rms_norm,
    rotary,
    routed_glu,
    row_copies,
    row_sums,
    segments,
    short_conv,
    short_conv_input,
    tiles,
    transpose,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}
# The last rows of a matrix with this stride lie past element 2**31.
FAR = 2**29 + 64


@pytest.fixture(
    params=[
        pytest.param((torch.float32, 0), id="fp32"),
        pytest.param((torch.float16, 0), id="fp16", marks=pytest.mark.gpu),
        pytest.param((torch.bfloat16, 0), id="bf16", marks=pytest.mark.gpu),
        pytest.param((torch.bfloat16, FAR), id="past-2**31", marks=pytest.mark.gpu),
    ]
)
def matrix(request):
    """Makes rows of random values, as a view into a wider buffer."""
    dtype, stride = request.param
    torch.manual_seed(0)
    far = torch.empty(4 * stride + 2**20, dtype=dtype, device=DEVICE) if stride else None
    used = 0

    def make(width, rows=5):
        nonlocal used
        if far is None:
            return torch.randn(rows, width + 3, device=DEVICE).to(dtype)[:, :width]
        used += width
        return far.as_strided((rows, width), (-(-4 * stride // (rows - 1)), 1), used - width).normal_()

    yield make
    far = None
    torch.cuda.empty_cache()


def assert_close(ours, theirs):
    assert distance(ours, theirs) < TOLERANCE[ours.dtype]


def room_to_round(x, dtype=fp8.E4M3 if DEVICE == "cuda" else torch.float32):
    """The interpreter loses the carry when it rounds to FP8, so on a CPU `assert_rounded` does the last cast."""
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    return fp8.Rounded(x.new_empty(x.shape, dtype=dtype), x.new_empty(len(x), dtype=torch.float32))


def assert_rounded(rounded, exact, by_power=False):
    values, largest = rounded.values.to(fp8.E4M3).float(), exact.abs().amax(1, keepdim=True)
    least = 224 if by_power else 448
    assert torch.equal(values.abs().amax(1, keepdim=True) >= least, largest > 0)
    assert not by_power or (torch.frexp(rounded.scales).mantissa == 0.5).all()
    # Half a step of three bits of mantissa, or of the subnormal values.
    error = (values * rounded.scales[:, None] - exact).abs()
    assert (error <= torch.maximum(exact.abs() / 16, largest / least / 2**10) * 1.001).all()


def normed(x, weight, offset):
    return torch_rms_norm(x, x.shape[-1:], None if weight is None else offset + weight.double(), 1e-5)


def gated(gate_up, gelu):
    gate, up = gate_up.chunk(2, dim=1)
    return (torch_gelu(gate, approximate="tanh") if gelu else silu(gate)) * up


@pytest.mark.parametrize(("width", "offset"), [(37, 0.0), (1100, 1.0), (64, None)])
@pytest.mark.parametrize("adds", [False, True])
def test_rms_norm(matrix, width, offset, adds):
    x, dy, residual = matrix(width), matrix(width), matrix(width)
    norm = rms_norm.Norm(None, 1e-5) if offset is None else rms_norm.Norm(matrix(width)[0], 1e-5, offset)
    exact = x.double().requires_grad_()
    y = normed(exact, norm.weight, offset)
    y.backward(dy.double())
    for forward, backward in (
        (rms_norm.forward_reference, rms_norm.backward_reference),
        (rms_norm.forward_kernel, rms_norm.backward_kernel),
    ):
        out, dx = matrix(width), matrix(width)
        copy = x.new_zeros(x.shape)
        forward(x, norm, out, copy if adds else None, residual if adds else None)
        assert torch.equal(copy, adds * x)
        backward(dy, x, norm, residual if adds else None, dx)
        assert_close(out, y + adds * residual)
        assert_close(dx, exact.grad + adds * residual)


@pytest.mark.parametrize(("tokens", "heads", "size"), [(5, 1, 1100), (65, 3, 10)])
def test_norm_weight(matrix, tokens, heads, size):
    x, dy = (matrix(heads * size, tokens).unflatten(1, (heads, size)) for _ in range(2))
    weight = torch.ones(size, dtype=torch.float64, device=DEVICE, requires_grad=True)
    normed(x.double(), weight, 0.0).backward(dy.double())
    for grad in (norm_weight.reference, norm_weight.kernel):
        assert_close(grad(dy, x, 1e-5), weight.grad)


@pytest.mark.parametrize(
    ("heads", "size", "pairs", "interleaved", "offset"),
    [
        (3, 10, 5, False, "no norm"),
        (19, 64, 32, False, 0.0),
        (5, 512, 256, False, 1.0),
        (3, 96, 36, False, 1.0),
        (3, 64, 16, True, "no norm"),
        (3, 64, 16, True, 0.0),
        (2, 256, 0, False, "no weight"),
    ],
)
def test_rotary(matrix, heads, size, pairs, interleaved, offset):
    def states():
        # With a gate for each head, the queries are every second one.
        return matrix(2 * heads * size).unflatten(1, (-1, size))[:, ::2]

    x, dy, turns = states(), states(), torch.randn(5, pairs, device=DEVICE)
    angles = rotary.Angles(turns.cos(), turns.sin(), interleaved) if pairs else None
    norms = {"no norm": None, "no weight": rms_norm.Norm(None, 1e-5)}
    norm = norms[offset] if offset in norms else rms_norm.Norm(matrix(size)[0], 1e-5, offset)
    exact = x.double().requires_grad_()
    y = normed(exact, norm.weight, offset) if norm else exact
    paired = y[..., : 2 * pairs].unflatten(2, (pairs, 2) if interleaved else (2, pairs))
    axis = 3 if interleaved else 2
    turned = torch.complex(*paired.unbind(axis)) * torch.polar(torch.ones_like(turns), turns)[:, None]
    y = torch.cat([torch.stack([turned.real, turned.imag], axis).flatten(2), y[..., 2 * pairs :]], dim=2)
    y.backward(dy.double())
    for forward, backward in (
        (rotary.forward_reference, rotary.backward_reference),
        (rotary.forward_kernel, rotary.backward_kernel),
    ):
        in_place, dx = states().copy_(x), states()
        forward(in_place, angles, norm, in_place)
        backward(dy, x, angles, norm, dx)
        assert_close(in_place, y)
        assert_close(dx, exact.grad)


@pytest.mark.parametrize(("width", "gelu"), [(37, False), (2100, False), (2100, True)])
def test_glu(matrix, width, gelu):
    gate_up, dy = matrix(2 * width), matrix(width)
    exact = gate_up.double().requires_grad_()
    y = gated(exact, gelu)
    y.backward(dy.double())
    for forward, backward in (
        (glu.forward_reference, glu.backward_reference),
        (glu.forward_kernel, glu.backward_kernel),
    ):
        out, grad, again = matrix(width), matrix(2 * width).copy_(gate_up), matrix(width).copy_(dy)
        forward(gate_up, out, gelu)
        backward(grad, again, gelu)
        assert_close(out, y)
        assert_close(again, y)
        assert_close(grad, exact.grad)


def needs_tiles(tensor):
    if not tiles.suits(tensor.device, tensor.dtype):
        pytest.skip("not used in this dtype on this GPU")


@pytest.mark.parametrize(("tokens", "width", "rank"), [(5, 37, 5), (65, 1104, 16)])
@pytest.mark.parametrize("activation", [None, "silu", "gelu"])
def test_lora_input(matrix, tokens, width, rank, activation):
    source, gelu = matrix(width * (2 if activation else 1), tokens), activation == "gelu"
    needs_tiles(source)
    a = source.new_zeros(64, width).T
    a[:, :rank].normal_()
    exact = gated(source.double(), gelu) if activation else source.double()
    for fill in (lora_input.reference, lora_input.kernel):
        values, low = matrix(width, tokens), matrix(64, tokens)
        fill(source, a, 1.5, values, low, gelu, None)
        assert_close(values, exact)
        assert_close(low, 1.5 * exact @ a.double())


@pytest.mark.parametrize(("tokens", "width", "rank", "adapters"), [(5, 37, 5, 3), (1089, 144, 16, 2), (33, 64, 40, 1)])
@pytest.mark.parametrize("is_turing", [False, True])
def test_lora_under_dropout(matrix, monkeypatch, tokens, width, rank, adapters, is_turing):
    tokens = min(tokens, 9) if is_turing else tokens
    x, d_low, start = (matrix(count, tokens) for count in (width, rank * adapters, width))
    if is_turing:
        monkeypatch.setattr(tiles, "suits", lambda *_: False)
        for name in ("_project", "_add_input_grad", "_a_grad"):
            monkeypatch.delattr(lora_dropout, name)
    else:
        needs_tiles(x)
    a, masks = (
        torch.randn(rank * adapters, width, device=DEVICE).to(x.dtype),
        lora_dropout.Masks(2**31 - 5, 0.3, adapters),
    )
    exact_x, exact_a = x.double().requires_grad_(), a.double().requires_grad_()
    dropped = [exact_x * masks.factors(adapter, x) for adapter in range(adapters)]
    image = torch.cat([seen @ own.T for seen, own in zip(dropped, exact_a.chunk(adapters), strict=True)], dim=1)
    image.backward(d_low.double())
    for kind in ("reference", "kernel"):
        drop, project, add_input_grad, a_grad = (
            getattr(lora_dropout, f"{name}_{kind}") for name in ("drop", "project", "add_input_grad", "a_grad")
        )
        out, low, dx = matrix(width, tokens), matrix(rank * adapters, tokens), matrix(width, tokens).copy_(start)
        drop(x, masks, adapters - 1, out)
        project(x, a, masks, 1.5, low)
        add_input_grad(d_low, a, masks, dx)
        assert_close(out, dropped[-1])
        assert_close(low, 1.5 * image)
        assert_close(dx, start + exact_x.grad)
        assert_close(a_grad(d_low, x, masks), exact_a.grad)


@pytest.mark.parametrize(
    ("tokens", "width", "rank", "gelu"), [(5, 37, 5, False), (1089, 304, 16, False), (33, 144, 8, True)]
)
def test_glu_with_lora(matrix, tokens, width, rank, gelu):
    gate_up, dy, dy_low, x_low = (matrix(count, tokens) for count in (2 * width, width, 64, 64))
    needs_tiles(gate_up)
    b = gate_up.new_zeros(2 * width, 64)
    b[:width, :rank].normal_()
    b[width:, rank : 2 * rank].normal_()
    exact = gate_up.double().requires_grad_()
    active = gated(exact, gelu)
    active.backward(dy.double())
    db = exact.grad.T @ x_low.double()
    products = (dy_low[:, :rank].double().T @ active, db[:width, :rank], db[width:, rank : 2 * rank])
    for backward in (glu_lora.reference, glu_lora.kernel):
        d, d_low = matrix(2 * width, tokens).copy_(gate_up), matrix(64, tokens)
        gradients = backward(d, dy, dy_low, x_low, b, rank, 1.5, d_low, gelu)
        assert_close(d, exact.grad)
        assert_close(d_low, 1.5 * exact.grad @ b.double())
        for ours, theirs in zip(gradients, products, strict=True):
            assert ours.dtype == torch.float32 and distance(ours, theirs) < TOLERANCE[d.dtype]


@pytest.mark.parametrize(
    ("tokens", "width", "rank", "gelu"), [(5, 48, 5, False), (545, 304, 16, False), (33, 4240, 8, True)]
)
def test_glu_between_fp8_products(matrix, tokens, width, rank, gelu):
    gate_up, dy, dy_low, x_low = (matrix(count, tokens) for count in (2 * width, width, 64, 64))
    needs_tiles(gate_up)
    a, b = matrix(width, rank).contiguous() / 4, gate_up.new_zeros(2 * width, 64)
    b[:width, :rank].normal_(std=0.3)
    b[width:, rank : 2 * rank].normal_(std=0.3)
    # A row of zeros, and one whose largest values come last.
    gate_up[1], x_low[1] = 0, 0
    gate_up[2, -1] *= 100
    gate_up[2, width - 1] = 9
    factors, before = torch.rand(2 * width, device=DEVICE), gate_up.clone()
    exact = (gate_up.double() + x_low.double() @ b.double().T).requires_grad_()
    active = gated(exact, gelu)
    active.backward(dy.double() + dy_low[:, :rank].double() @ a.double())
    db = exact.grad.T @ x_low.double()
    products = (dy_low[:, :rank].double().T @ active, db[:width, :rank], db[width:, rank : 2 * rank])
    for forward, backward in ((glu_fp8.reference, glu_lora.reference), (glu_fp8.kernel, glu_lora.kernel)):
        out, d, low, d_low = room_to_round(dy), room_to_round(gate_up), matrix(64, tokens), matrix(64, tokens)
        forward(gate_up, x_low, b, a, 1.5, gelu, out, low)
        gradients = backward(gate_up, dy, dy_low, x_low, b, rank, 1.5, d_low, gelu, glu_lora.Fp8(a, factors, d))
        assert torch.equal(gate_up, before) and not low[:, rank:].any()
        assert_close(low[:, :rank], 1.5 * active @ a.double().T)
        assert_close(d_low, 1.5 * exact.grad @ b.double())
        for ours, theirs in zip(gradients, products, strict=True):
            assert distance(ours, theirs) < TOLERANCE[dy.dtype]
        for (values, scales), wanted in ((out, active), (d, exact.grad * factors)):
            values, largest = values.to(fp8.E4M3).float(), wanted.abs().amax(1, keepdim=True)
            assert ((values.abs().amax(1, keepdim=True) >= 224) == (largest > 0)).all()
            # Half a step of three bits of mantissa or a whole one of the subnormals, after a rounding to 16 bits.
            error = (values * scales[:, None] - wanted).abs()
            assert (error <= torch.maximum(wanted.abs() / 15, largest / 224 / 2**9)).all()


@pytest.mark.parametrize(("heads", "size"), [(3, 10), (5, 256)])
def test_head_gate(matrix, heads, size):
    x, dy = (matrix(heads * size).contiguous().unflatten(1, (heads, size)) for _ in range(2))
    gates, d_gates = (matrix(2 * heads * size).unflatten(1, (-1, size))[:, 1::2] for _ in range(2))
    exact = [one.double().requires_grad_() for one in (x, gates)]
    wanted = exact[0] * exact[1].sigmoid()
    wanted.backward(dy.double())
    for kind in ("reference", "kernel"):
        out, dx = torch.zeros_like(x), dy.clone()
        getattr(head_gate, f"forward_{kind}")(x, gates, out)
        getattr(head_gate, f"backward_{kind}")(dx, gates, out, d_gates.zero_())
        for ours, theirs in ((out, wanted), (dx, exact[0].grad), (d_gates, exact[1].grad)):
            assert_close(ours, theirs)


@pytest.mark.parametrize(("terms", "heads", "sharers", "size"), [(1, 3, 1, 10), (2, 9, 3, 128)])
def test_head_sums(matrix, terms, heads, sharers, size):
    parts = matrix(terms * heads * sharers * size).contiguous().view(terms, 5, heads, sharers, size)
    for add_up in (head_sums.reference, head_sums.kernel):
        add_up(parts, out := parts.new_zeros(5, heads, size))
        assert_close(out, parts.double().sum((0, 3)))


@pytest.mark.parametrize("width", [37, 1104])
def test_row_copies(matrix, width):
    places = torch.randperm(15, device=DEVICE)
    # The gradient of a sum has strides of zero.
    for source in (matrix(width), matrix(1).expand(5, width), torch.randn(5, width, device=DEVICE)):
        for spread in (row_copies.reference, row_copies.kernel):
            spread(source, places.view(5, 3), out := matrix(width, 15))
            assert torch.equal(out[places], source.to(out.dtype).repeat_interleave(3, 0))


@pytest.mark.parametrize("width", [37, 1024])
def test_row_sums(matrix, width):
    index = torch.tensor([0, 1, 0, 2, 0, 0, 3, 0, 1, 0, 0, 4, 0, 3, 0, 0, 2], device=DEVICE)
    source = matrix(width, len(index))
    offsets = torch.nn.functional.pad(index.bincount().cumsum(0), (1, 0))
    exact = torch.zeros(5, width, dtype=torch.float64, device=DEVICE).index_add_(0, index, source.double())
    for add_up in (row_sums.reference, row_sums.kernel):
        out = matrix(width)
        add_up(source, index.argsort(), offsets, out)
        assert_close(out, exact)


@pytest.mark.parametrize("width", [37, 1104])
def test_cells(matrix, width):
    for write in (cell_copy.reference, lambda *arguments: cell_copy.kernel(*arguments)()):
        buffer, other = matrix(width + 16), torch.zeros(4, 9, dtype=matrix(1).dtype, device=DEVICE)
        wanted, places = buffer.clone(), [(slice(3, 5), slice(0, width)), (slice(0, 3), slice(width, width + 7))]
        *sources, last = (torch.randn(shape, device=DEVICE) for shape in ((2, width), (3, 7), (4, 2)))
        for place, source in zip(places, sources, strict=True):
            wanted[place] = source
        write([*(buffer[place] for place in places), other[:, :2]], [*sources, last])
        assert torch.equal(buffer, wanted)
        assert torch.equal(other[:, :2], last.to(other.dtype)) and not other[:, 2:].any()


def test_cells_take_a_source_that_is_not_contiguous(matrix):
    cell, source = matrix(37), torch.randn(37, 5, device=DEVICE).T
    cell_copy.writer([cell], [source])()
    assert torch.equal(cell, source.to(cell.dtype))


@pytest.mark.parametrize(("width", "scale", "softcap"), [(37, 1.0, None), (20011, 1.0, None), (9001, 0.5, 6.0)])
@pytest.mark.parametrize("gradient", [False, True])
def test_log_softmax(matrix, width, scale, softcap, gradient):
    logits = matrix(width).mul_(4)
    targets = torch.tensor([0, width - 1, 5, 7, int(logits[4].argmax())], device=DEVICE)
    raw = logits.double().requires_grad_()
    exact = softcap * (raw * scale / softcap).tanh() if softcap else raw
    all_log_probs = exact.log_softmax(1)
    log_probs = all_log_probs.gather(1, targets[:, None])[:, 0]
    entropy = -(all_log_probs.exp() * all_log_probs).sum(1)
    shares = torch.tensor([[1, 0], [0, -1], [-1, 0.3], [0.2, 1], [0, 0]], device=DEVICE)
    (mixed,) = torch.autograd.grad((torch.stack([log_probs, entropy], 1) * shares).sum(), raw, retain_graph=True)
    log_probs.sum().backward()
    fields = (log_probs, entropy, exact.mean(1), (2 * all_log_probs).logsumexp(1), exact.argmax(1) == targets)
    for score in (log_softmax.reference, log_softmax.kernel):
        buffer, out = matrix(width).copy_(logits), torch.full((5, 5), torch.nan, device=DEVICE)
        score(buffer, targets, out, gradient, scale, softcap)
        torch.testing.assert_close(out, torch.stack(fields, dim=1).float(), atol=1e-4, rtol=1e-5)
        assert_close(buffer, raw.grad * log_softmax.GRADIENT_SCALE if gradient else logits)
        if gradient:
            score(buffer.copy_(logits), targets, out, gradient, scale, softcap, shares)
            assert_close(buffer, mixed * log_softmax.GRADIENT_SCALE)


@pytest.mark.parametrize("widths", [(64 * 67, 64, 192), (100, 64, 64)])
def test_dequantize(matrix, widths):
    weights = [matrix(width) for width in widths]
    quantized = [
        quantize_4bit(weight.contiguous(), quant_type=kind, compress_statistics=nested)
        for weight, (kind, nested) in zip(weights, [("nf4", True), ("fp4", False), ("nf4", True)], strict=True)
    ]
    ours, theirs = ([(*pair, matrix(width)) for pair, width in zip(quantized, widths, strict=True)] for _ in "12")
    (nf4.dequantizer if widths[0] % 64 else nf4.kernel)(ours)()
    nf4.reference(theirs)
    for weight, (*_, found), (*_, wanted) in zip(weights, ours, theirs, strict=True):
        assert distance(wanted, weight) < 0.2
        assert_close(found, wanted)


def test_dequantize_a_stack_beside_a_matrix():
    torch.manual_seed(0)
    quantized = quantize_4bit(torch.randn(3 * 40, 128, device=DEVICE), quant_type="nf4", compress_statistics=True)
    ours, theirs = ([torch.zeros(shape, device=DEVICE) for shape in ((3, 48, 136), (120, 136))] for _ in "12")
    nf4.kernel([(*quantized, ours[0][:, :40, :128]), (*quantized, ours[1][:, :128])])()
    nf4.reference([(*quantized, theirs[0][:, :40, :128]), (*quantized, theirs[1][:, :128])])
    for found, wanted in zip(ours, theirs, strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize("gate", [routed_glu.Gate(), routed_glu.Gate(gelu=True), routed_glu.Gate(clamp=(0.8, 1.702))])
@pytest.mark.parametrize("width", [37, 1100])
def test_routed_glu(matrix, gate, width):
    gate_up, dy, weights = matrix(2 * width), matrix(width), torch.rand(5, device=DEVICE)
    exact = [values.double().requires_grad_() for values in (gate_up, weights)]
    active = gated(exact[0], gate.gelu)
    if gate.clamp:
        low, up = exact[0][:, 0::2].clamp(max=0.8), exact[0][:, 1::2].clamp(-0.8, 0.8)
        active = silu(1.702 * low) / 1.702 * (up + 1)
    out = active * exact[1][:, None]
    wanted = (out, out, *torch.autograd.grad(out, exact, dy.double()))

    for way in ("kernel", "reference"):
        y, again, d_gate_up = matrix(width), matrix(width).copy_(dy), matrix(2 * width)
        getattr(routed_glu, f"forward_{way}")(gate_up, weights, gate, y)
        d_weights = getattr(routed_glu, f"backward_{way}")(gate_up, weights, gate, again, d_gate_up)
        for ours, theirs in zip((y, again, d_gate_up, d_weights), wanted, strict=True):
            assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "window", "softcap"),
    [
        (6, 2, 64, None, None),
        (2, 2, 128, None, None),
        (5, 1, 64, 9, None),
        (2, 1, 256, 40, 1.5),
        (4, 1, 512, None, None),
    ],
)
def test_attention(matrix, heads, key_heads, size, window, softcap):
    # A row, its twin that borrows more than a block of its keys, and a single token.
    layout = Layout([83, 13, 1], [np.r_[:83], np.r_[:67, 83:96], np.r_[96:97]], torch.device(DEVICE))
    shapes = ((97, heads), (164, 2 * key_heads))
    query, key_value, d_query, d_key_value = (matrix(n * size, rows).unflatten(1, (n, size)) for rows, n in 2 * shapes)
    if DEVICE == "cuda" and not segments.suits(query.device, query.dtype, size):
        pytest.skip("not used in this dtype on this GPU")
    d_out, options = torch.randn_like(query).contiguous(), Options(0.1, window, softcap)
    exact = [states.double().requires_grad_() for states in (query, key_value)]
    wanted = attend_with_logsumexp("eager", exact[0], *exact[1].chunk(2, dim=1), layout, options)

    found = attention_forward.kernel(query, key_value, layout, 0.1, window, softcap)
    attention_backward.kernel(query, key_value, *found, layout, 0.1, window, softcap, d_out, d_query, d_key_value)

    grads = torch.autograd.grad(wanted[0], exact, d_out.double())
    for ours, theirs in zip((*found, d_query, d_key_value), (*wanted, *grads), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("width", "has_factors", "by_power"), [(48, False, False), (4500, True, False), (48, False, True)]
)
def test_rounding_to_fp8(matrix, width, has_factors, by_power):
    x, factors = matrix(width), torch.rand(width, device=DEVICE) if has_factors else None
    x[1], x[2] = 0, x[2] * 1e-3
    for fill in (fp8.reference, fp8.kernel):
        out = room_to_round(x)
        fill(x, factors, out, by_power)
        assert_rounded(out, x.float() * (factors if has_factors else 1), by_power)


def test_the_norm_rounds_what_it_writes(matrix):
    x, norm = matrix(1100), rms_norm.Norm(matrix(1100)[0], 1e-5)
    x[1] = 0
    for forward in (rms_norm.forward_reference, rms_norm.forward_kernel):
        out, rounded = matrix(1100), room_to_round(x)
        forward(x, norm, out, None, None, rounded)
        assert_close(out, normed(x.double(), norm.weight, 0.0))
        assert_rounded(rounded, out.float())


@pytest.mark.parametrize(("tokens", "width", "halves"), [(5, 37, 1), (65, 1104, 2), (17, 1024, 2)])
def test_lora_input_rounds_what_it_writes(matrix, tokens, width, halves):
    source = matrix(width * halves, tokens)
    needs_tiles(source)
    source[1], source[2] = 0, source[2] * 1e-1
    for fill in (lora_input.reference, lora_input.kernel):
        values = matrix(width, tokens)
        rounded = room_to_round(values)
        fill(source, source.new_zeros(64, width).T, 1.5, values, matrix(64, tokens), False, rounded)
        assert_close(values, gated(source.double(), gelu=False) if halves == 2 else source)
        assert_rounded(rounded, values.float())


@pytest.mark.parametrize("form", [frozen.FourBit, frozen.EightBit, frozen.Frozen])
def test_each_form_of_weight_is_written_in_fp8_again_and_again(form):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(192, outputs, bias=False, device=DEVICE).requires_grad_(False) for outputs in (48, 16)]
    cells = [room_to_round(layer.weight, fp8.E4M3) for layer in layers]
    if form is frozen.EightBit:
        layers = [EightBitLinear(layer, torch.device(DEVICE)) for layer in layers]
    for layer in layers if form is frozen.FourBit else ():
        layer.weight.data, layer.quant_state = quantize_4bit(layer.weight, quant_type="nf4", compress_statistics=True)
    dense = [torch.empty(cell.values.shape, device=DEVICE) for cell in cells]
    form.writer(layers, dense)()

    write = form.fp8_writer(layers, cells)
    for _ in range(2):
        for cell in cells:
            cell.values.view(torch.uint8).zero_()
        write()
        for cell, wanted in zip(cells, dense, strict=True):
            assert_rounded(cell, wanted)


def test_dequantize_with_a_divisor_for_each_row():
    torch.manual_seed(0)
    weights = [torch.randn(rows, 192, device=DEVICE) for rows in (48, 5)]
    jobs = [(*quantize_4bit(one, quant_type="nf4", compress_statistics=True), one) for one in weights]
    divisors = [torch.rand(len(one), device=DEVICE) + 0.1 for one in weights]
    nf4.reference(jobs)
    wanted = [one / divisor[:, None] for one, divisor in zip(weights, divisors, strict=True)]
    nf4.kernel(jobs, divisors)()
    for found, exact in zip(weights, wanted, strict=True):
        assert_close(found, exact)


@pytest.mark.parametrize("terms", ["lora bias residual", "lora", "bias", "residual"])
def test_completing_a_product(matrix, terms):
    product, b = matrix(144, 70).contiguous(), matrix(32, 144).contiguous()
    # The backward pass gives it LoRA's A, transposed.
    b = b.T.contiguous().T if terms == "lora" else b
    low, bias, residual = (
        one if name in terms else None
        for name, one in (("lora", matrix(32, 70)), ("bias", matrix(144)[0]), ("residual", matrix(144, 70)))
    )
    exact = product.double() + (0 if low is None else low.double() @ b.double().T)
    exact += sum(term.double() for term in (bias, residual) if term is not None)
    for add in (lora_output.reference, lora_output.kernel):
        out = matrix(144, 70)
        add(product, low, b, bias, residual, out)
        # A GPU multiplies fp32 tiles in TF32.
        assert distance(out, exact) < max(TOLERANCE[out.dtype], 1e-3 * (DEVICE == "cuda"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_transposing(device):
    if device != DEVICE:
        pytest.skip("Triton's interpreter is off")
    source = torch.randint(1, 256, (144, 272), dtype=torch.uint8, device=device)
    for copy in (transpose.reference, transpose.kernel):
        whole = source.new_zeros(272, 200)
        copy(source, whole[:, 16:160])
        assert torch.equal(whole[:, 16:160], source.T) and whole.count_nonzero() == source.numel()


@pytest.mark.parametrize(("heads", "size", "values", "width"), [(2, 10, 26, 4), (1, 128, 256, 3)])
def test_short_conv(matrix, heads, size, values, width):
    # Twelve sequences go on from tokens 15 to 17 of the first, which lie in two blocks. One is a single token.
    lengths, keys = [20, *[3, 1, 2] * 4, 9], [np.arange(20)]
    for at, own in enumerate(lengths[1:]):
        start = sum(lengths[: at + 1])
        keys.append(np.concatenate([np.arange(16 + at % 3 if at < 12 else 0), np.arange(start, start + own)]))
    tokens, widths = sum(lengths), [heads * size, heads * size, values]
    indices = short_conv_input.indices(Tree(Layout(lengths, keys, torch.device(DEVICE))).windows(width))
    reads = short_conv_input.Reads(*(torch.from_numpy(one).to(DEVICE) for one in indices))
    x, weight = matrix(sum(widths), tokens), matrix(width, sum(widths)).contiguous()
    shapes = [(tokens, heads, size), (tokens, heads, size), (tokens, 1, values)]
    grads = [torch.randn(shape, device=DEVICE).to(x.dtype) for shape in shapes]
    exact = [one.double().requires_grad_() for one in (x, weight)]
    sums = [
        conv1d(exact[0][places].T, exact[1][:, None], padding=width - 1, groups=len(weight)).T[: len(places)][-own:]
        for places, own in zip(keys, lengths, strict=True)
    ]
    query, key, value = (
        one.view(shape) for one, shape in zip(silu(torch.cat(sums)).split(widths, 1), shapes, strict=True)
    )
    wanted = [normalize(query, dim=2), normalize(key, dim=2), value]
    torch.autograd.backward(wanted, [grad.double() for grad in grads])
    for forward, backward, fill in (
        (short_conv.forward_reference, short_conv.backward_reference, short_conv_input.reference),
        (short_conv.forward_kernel, short_conv.backward_kernel, short_conv_input.kernel),
    ):
        parts, d_sums, dx = [x.new_empty(shape) for shape in shapes], x.new_empty(x.shape), x.new_empty(x.shape)
        forward(x, weight, reads.windows, parts)
        d_weight = backward(x, weight, reads.windows, grads, d_sums, True)
        assert backward(x, weight, reads.windows, grads, d_sums.zero_(), False) is None
        fill(d_sums, weight, reads, dx)
        for ours, theirs in zip([*parts, dx, d_weight], [*wanted, *(one.grad for one in exact)], strict=True):
            assert_close(ours, theirs)
