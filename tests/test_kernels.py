"""Each tuned kernel against the reference, in values and gradients, on awkward shapes."""

import pytest
import torch
import torch.nn.functional as F

from homespun.formats.bit_packing import pack
from homespun.formats.coded import Coded
from homespun.model.packing import packed
from homespun.model.sources import StreamedWeight
from homespun.ops.calibration import Calibration
from homespun.ops.cpu import nf4, processor
from homespun.ops.cpu.float_matrix import multiply_rows
from homespun.ops.cpu.int8 import Int8Weight
from homespun.ops.cpu.int8_matrix import Int8Matrix
from homespun.ops.cpu.jit import Tape
from homespun.ops.cpu.memory import NO_VECTOR
from homespun.ops.cpu.ops import CpuOps
from homespun.ops.cpu.quantize import Conditioning
from homespun.ops.cpu.recorded import Factors, RecordedOps
from homespun.ops.cpu.sweep import sweep
from homespun.ops.layers import (
    FloatWeight,
    Head,
    Linear,
    LowRank,
    Nonlinearity,
    Norm,
    TokenTable,
    frozen,
)
from homespun.ops.layout import Attention, LayerCache, Layout, Rotation, Segment
from homespun.ops.reference import Ops


@pytest.fixture(autouse=True, params=[1, 3], ids="{}-threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def assert_same_op(run, inputs, tolerance=2e-5, reference=None):
    results = []
    for ops, function in ((CpuOps(), run), (Ops(), reference or run)):
        torch.manual_seed(1)
        output = function(ops)
        results.append([output, *torch.autograd.grad(output, inputs, torch.randn_like(output))])
    for got, wanted in zip(*results, strict=True):
        assert error(got, wanted) < tolerance


def calibrated(matrix, x, **options):
    return Int8Weight.of(matrix, Calibration.measure(x.detach(), torch.arange(len(x)) == 0), **options)


FIRSTS = {
    "plain": lambda: None,
    "rms": lambda: Norm(torch.randn(80), None, 1e-5, centred=False),
    "layer": lambda: Norm(torch.randn(80), torch.randn(80), 1e-5, centred=True),
    "swiglu": lambda: Nonlinearity("silu", gated=True),
    "geglu": lambda: Nonlinearity("gelu_tanh", gated=True),
    "gelu": lambda: Nonlinearity("gelu", gated=False),
    "relu": lambda: Nonlinearity("relu", gated=False),
}


@pytest.mark.parametrize("first", FIRSTS)
@pytest.mark.parametrize(("tokens", "rank", "dropout"), [(1, 16, 0), (53, 3, 0), (150, 20, 0.3)])
@pytest.mark.parametrize("kind", ["float", "streamed", "int8"])
def test_project(first, tokens, rank, dropout, kind):
    first = FIRSTS[first]()
    x = (3 * torch.randn(tokens, 160 if getattr(first, "gated", False) else 80) + 0.5).requires_grad_()
    onto, matrix = torch.randn(tokens, 112, requires_grad=True), torch.randn(112, 80)
    exact = Linear(FloatWeight(matrix), torch.randn(112))
    weight = {
        "float": exact.weight,
        "streamed": StreamedWeight((112, 80), lambda: matrix),
        "int8": calibrated(matrix, torch.randn(64, 80)),
    }[kind]
    linear = Linear(weight, exact.bias)
    lora = LowRank(torch.randn(80, 2, rank), torch.randn(112, rank), ((0, 48), (80, 112)), 0.25, dropout)
    linear.lora = exact.lora = lora
    assert_same_op(
        lambda ops: ops.project(x, linear, first, onto),
        [x, onto, lora.down, lora.up],
        tolerance=0.03 if kind == "int8" else 2e-5,
        reference=lambda ops: ops.project(x, exact, first, onto),
    )


def test_project_with_nothing_to_train_below():
    x, linear = torch.randn(9, 80), Linear(FloatWeight(torch.randn(32, 80)))
    linear.lora, norm = LowRank(torch.randn(80, 1, 4), torch.randn(32, 4), ((0, 32),), 2.0), FIRSTS["rms"]()
    assert_same_op(lambda ops: ops.project(x, linear, norm), [linear.lora.down, linear.lora.up])


@pytest.mark.parametrize("first", ["plain", "rms", "layer"])
@pytest.mark.parametrize(("tokens", "kind"), [(1, "int8"), (601, "int8"), (53, "bf16"), (53, "fp32")])
def test_project_with_everything_trained(first, tokens, kind):
    x, matrix, first = torch.randn(tokens, 80), torch.nn.Parameter(torch.randn(144, 80)), FIRSTS[first]()
    exact = Linear(FloatWeight(matrix), torch.randn(144))
    narrow = matrix.detach().to(torch.bfloat16 if kind == "bf16" else torch.float32)
    linear = Linear(calibrated(narrow, torch.randn(64, 80)) if kind == "int8" else FloatWeight(narrow))
    linear.weight.master, exact.weight.master, linear.bias = matrix, matrix, exact.bias.requires_grad_()
    trained = [matrix, exact.bias, *(first.requires_grad_().parameters() if first else ())]
    runs = [lambda ops, one=one: ops.project(x, one, first) for one in (linear, exact)]
    assert_same_op(runs[0], trained, 2e-5 if kind == "fp32" else 0.03, reference=runs[1])
    for _ in range(3):
        runs[0](CpuOps()).backward(dy := torch.ones(tokens, 144))
    assert error(matrix.grad, 3 * torch.autograd.grad(runs[1](Ops()), matrix, dy)[0]) < 0.01


@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 16, 16), (401, 112, 272)])
def test_float_rows_both_ways(tokens, outputs, inputs):
    matrix, x, dy = torch.randn(outputs, inputs), torch.randn(tokens, inputs), torch.randn(tokens, outputs)
    for rows, back, wanted in (x, False, x @ matrix.T), (dy, True, dy @ matrix):
        multiply_rows(rows.numpy(), matrix.numpy(), back, (got := torch.empty_like(wanted)).numpy())
        assert error(got, wanted) < 1e-6


def test_dropout_keeps_the_stated_share():
    lora = LowRank(torch.zeros(999, 1, 1), torch.zeros(1, 1), ((0, 1),), 1.0, dropout=0.2)
    mask = lora.draw_mask(201)
    assert mask.float().mean() == pytest.approx(0.8, abs=0.005)
    assert lora.drop(torch.ones(201, 999), mask).mean() == pytest.approx(1, abs=0.01)
    assert len(mask.unique(dim=0)) > 190 and (mask.float().mean(dim=0) - 0.8).abs().max() < 0.12
    assert lora.eval().draw_mask(201) is None


def dequantized(rows, gains):
    quantized = sweep(rows.numpy(), how=Conditioning(gains, NO_VECTOR, NO_VECTOR))
    values = torch.from_numpy(quantized.values).transpose(2, 3).flatten(3).flatten(1, 2).double()
    return (values * torch.from_numpy(quantized.scales)[..., None])[:, : len(rows)].transpose(0, 1).flatten(1)


@pytest.mark.parametrize("channels", [16, 64, 592, 4112])
def test_byte_product_is_exact_even_when_rows_line_up_with_weights(channels):
    """Equal and opposite rows give the largest sums there can be, so any overflow would show."""
    matrix = torch.randn(48, channels)
    matrix[:8] = torch.eye(channels)[:8]  # these rotate to all-equal sizes
    matrix[8:12] = torch.from_numpy(Int8Matrix.of(matrix).conditioning.gains)  # and these to spikes
    x, int8 = torch.cat([matrix, -matrix]), Int8Weight(matrix.shape, Int8Matrix.of(matrix), None)
    gains = int8.ahead.conditioning.gains
    wanted = dequantized(x, gains) @ dequantized(matrix, 1 / gains).T
    assert ((int8(x) - wanted).abs() / torch.outer(x.norm(dim=1), matrix.norm(dim=1))).max() < 1e-6
    assert error(int8(x), x @ matrix.T) < 0.03


def test_int8_survives_huge_channels_and_huge_first_tokens():
    x = torch.randn(300, 256) + 20 * torch.randn(256)
    x[:, 7] *= 100
    x[::100, 40] += 1e5
    matrix = torch.randn(64, 256)
    matrix[:, 7] /= 100
    calibration = Calibration.measure(x[:200], torch.arange(200) % 100 == 0)
    noise = Int8Weight.of(matrix, calibration)(x[200:]) - x[200:] @ matrix.T
    assert noise.norm(dim=1).max() < 0.05 * (x[201:] @ matrix.T).std(dim=0).norm()


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_int8_does_not_hide_values_that_are_not_finite(bad):
    x = torch.randn(3, 64)
    x[1, 5], x[2] = bad, 0
    y = Int8Weight((16, 64), Int8Matrix.of(torch.randn(16, 64)), None)(x)
    assert y[0].isfinite().all() and not y[1].isfinite().any() and (y[2] == 0).all()


LAYOUTS = {
    "packed": [Segment(0, 5, 0, 5), Segment(5, 215, 5, 215), Segment(215, 248, 215, 248)],
    "prefix": [
        Segment(0, 101, 0, 101),
        Segment(101, 103, 101, 103, 0, 101),
        Segment(103, 210, 103, 210, 0, 101),
    ],
}


def rotation_of(layout, half):
    angles = torch.outer(layout.positions.float(), torch.rand(half))
    return Rotation(angles.cos(), angles.sin()) if half else None


@pytest.mark.parametrize("layout", ["packed", "prefix"])
@pytest.mark.parametrize(
    ("shape", "half"),
    [
        (Attention(9, 3, 64, 0.125), 32),
        (Attention(2, 2, 16, 0.7, 20), 4),
        (Attention(5, 1, 112, 0.1, 120), 0),
        (Attention(6, 2, 16, 0.3, slopes=(0.5, 0.25, 0.1, 0.05, 0.01, 0.002)), 0),
    ],
)
def test_attend(layout, shape, half):
    layout = Layout(tuple(LAYOUTS[layout]))
    qkv = torch.randn(len(layout.slots), (shape.heads + 2 * shape.kv_heads) * shape.head_size, requires_grad=True)
    rotation = rotation_of(layout, half)
    assert_same_op(lambda ops: ops.attend(qkv, shape, layout, rotation, None)[0], [qkv])


@pytest.mark.parametrize("dtype", [torch.float32] + [torch.float16] * processor.NATIVE_FP16)
@pytest.mark.parametrize(
    "shape", [Attention(4, 2, 32, 0.2), Attention(7, 1, 32, 0.2, 21), Attention(2, 2, 32, 0.2, slopes=(0.1, 0.01))]
)
def test_attend_with_a_cache(shape, dtype):
    layout = Layout((Segment(0, 1, 80, 220, 0, 80), Segment(1, 40, 224, 269, 0, 16), Segment(40, 41, 272, 273)))
    qkv, rotation = torch.randn(41, (shape.heads + 2 * shape.kv_heads) * 32), rotation_of(layout, 16)
    keys, values = torch.randn(shape.kv_heads, 18, 32, 16).to(dtype), torch.randn(shape.kv_heads, 18, 16, 32).to(dtype)
    keys[:, -1, :, 1:] = values[:, -1, 1:] = torch.nan  # slots that were never filled
    (got, got_cache), (wanted, wanted_cache) = (
        ops.attend(qkv, shape, layout, rotation, LayerCache(keys.clone(), values.clone())) for ops in (CpuOps(), Ops())
    )
    tolerance = 1e-5 if dtype == torch.float32 else 2e-3
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(got_cache, wanted_cache, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize(("tokens", "vocabulary"), [(1, 9), (7, 1001), (200, 70_000)])
@pytest.mark.parametrize("int8", [False, True])
def test_score(tokens, vocabulary, int8):
    matrix = frozen(F.pad(torch.randn(vocabulary, 32) / 2 + 3, (0, 0, 0, -vocabulary % 16)))
    hidden, targets = torch.randn(tokens, 32, requires_grad=True), torch.randint(vocabulary, (tokens,))
    table, bias = TokenTable(matrix), torch.randn(len(matrix))
    table.changed, table.change = (
        targets[:3].unique(),
        torch.nn.Parameter(torch.randn(len(targets[:3].unique()), 32) / 4),
    )
    exact, head = (Head(table, vocabulary, FloatWeight(matrix), bias) for _ in range(2))
    if int8:
        head.weight = calibrated(matrix, torch.randn(64, 32), centred=True)
        assert error(head(hidden), exact(hidden)) < 0.02
    assert_same_op(
        lambda ops: ops.score(hidden, head, targets),
        [hidden, table.change],
        tolerance=0.02 if int8 else 5e-5,
        reference=lambda ops: F.cross_entropy(
            (hidden @ matrix.index_add(0, table.changed, table.change).T + bias)[:, :vocabulary],
            targets,
            reduction="sum",
        ),
    )
    trained = [hidden, matrix.requires_grad_(), exact.bias.requires_grad_()]
    table.change, exact.weight.master = None, matrix
    assert_same_op(lambda ops: ops.score(hidden, exact, targets), trained, tolerance=5e-5)


@pytest.mark.parametrize("rows", [1, 2, 5, 8, 13, 19, 48])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inputs", [80, 4160])
def test_a_recorded_projection_equals_the_reference_each_time_that_it_plays(rows, dtype, inputs):
    x, onto, matrix = torch.randn(rows, inputs), torch.randn(rows, 176), torch.randn(176, inputs).bfloat16() / 16
    zeros, norm = torch.zeros(inputs), Norm(torch.rand(inputs), None, 1e-5, False)
    weight = (
        Int8Weight.of(matrix, Calibration(zeros, zeros, zeros + 1))
        if dtype == torch.int8
        else FloatWeight(matrix.to(dtype))
    )
    linear, plain = Linear(weight, bias := torch.randn(176)), Linear(FloatWeight(matrix.float()), bias)
    linear.lora = plain.lora = LowRank(torch.randn(inputs, 1, 8) / 16, torch.randn(176, 8), ((32, 96),), 0.5)
    ops, tape = RecordedOps({linear.lora: Factors.of(linear.lora)}), Tape()
    with tape.recording():
        y = ops.project(x, linear, norm, onto)
    for _ in range(2):
        x.normal_()
        tape.play()
        wanted = Ops().project(x, plain, norm, onto)
        assert (y - wanted).norm() < (0.02 if dtype == torch.int8 else 1e-5) * wanted.norm()


CODES = {
    "4 bits": {},
    "symmetric, one group": {"size": 10_000, "symmetric": True},
    "act-order": {"shuffled": True},
    "3 bits": {"bits": 3},
    "8 bits": {"bits": 8},
    "nf4": {"levels": nf4.LEVELS, "size": 64},
}


def random_codes(outputs, inputs, bits=4, size=32, symmetric=False, shuffled=False, levels=None):
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // size
    scales = torch.rand(int(groups.max()) + 1, outputs) + 0.5
    zeros = 2 ** (bits - 1) + torch.randint(-2, 2, scales.shape) * (not symmetric)
    coded = Coded.on_grid(pack(torch.randint(2**bits, (inputs, outputs)), bits), bits, scales, zeros, groups)
    return coded if levels is None else coded._replace(levels=levels, zeros=0 * coded.zeros)


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 16, 64), (7, 80, 4160), (101, 560, 192)])
def test_packed_products(kind, tokens, outputs, inputs):
    coded, x, dy = (
        random_codes(outputs, inputs, **CODES[kind]),
        torch.randn(tokens, inputs),
        torch.randn(tokens, outputs),
    )
    weight, matrix = packed(coded), coded.widened()
    assert error(torch.cat([piece.clone() for piece in weight.pieces()]), matrix) < 1e-6
    assert error(weight(x), x @ matrix.T) < 1e-5 and error(weight.backward(dy), dy @ matrix) < 1e-5
    calibration = Calibration.measure(torch.randn(300, inputs), torch.arange(300) == 0)
    widening, plain = weight.for_training(calibration), Int8Weight.of(matrix, calibration)
    assert error(widening(x), x @ matrix.T) < 1.25 * error(plain(x), x @ matrix.T) < 0.04
    assert error(widening.backward(dy), dy @ matrix) < 1.25 * error(plain.backward(dy), dy @ matrix) < 0.04
    assert error(weight.for_inference(calibration)(x), x @ matrix.T) < 0.03


@pytest.mark.parametrize("levels", [None, nf4.LEVELS], ids=["grid", "nf4"])
def test_the_4_bit_product_does_not_overflow_or_hide_what_is_not_finite(levels):
    coded = random_codes(16, 128, symmetric=True, levels=levels)
    coded = coded._replace(words=torch.tensor([0, -1] * 8, dtype=torch.int32).expand(16, 16))
    x = torch.tensor([1.0, -1.0, 0.0, 1.0])[:, None].repeat(1, 128)
    x[3, 70] = torch.nan
    y = packed(coded).for_inference(None)(x)
    assert error(y[:3], x[:3] @ coded.widened().T) < 0.01 and not y[3].isfinite().any()
