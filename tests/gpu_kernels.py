"""The GPU's ops against the reference, in a process of its own, since Triton reads its mode when it is imported.

`test_gpu.py` runs this under Triton's interpreter. On a real GPU: HOMESPUN_TEST_GPU=1 pytest tests/gpu_kernels.py
"""

import os
from functools import reduce

import pytest
import tiny
import torch
from tiny import IDS, train

import homespun
from homespun.formats.bit_packing import pack
from homespun.formats.coded import Coded
from homespun.model import devices
from homespun.model.packing import in_nf4
from homespun.ops.calibration import Calibration
from homespun.ops.gpu import int8
from homespun.ops.layers import Linear, LowRank, Nonlinearity
from homespun.ops.layout import Attention, LayerCache, Layout, Rotation, Segment
from homespun.ops.reference import Ops

ON_GPU = torch.cuda.is_available()
# Tracing without making code shows that each op is one graph, and keeps just what it would on a GPU.
COMPILING = {"backend": os.environ.get("HOMESPUN_TEST_COMPILER", "aot_eager_decomp_partition"), "fullgraph": True}
DEVICE = devices.find_device("cuda") if ON_GPU else devices.Triton(torch.device("cpu"), **COMPILING)
PACKED = (Segment(0, 70, 0, 70), Segment(70, 71, 70, 71), Segment(71, 100, 71, 100))
SHARING = (Segment(0, 24, 0, 24), Segment(24, 90, 24, 90, 0, 24), Segment(90, 100, 90, 100, 0, 24))


@pytest.fixture(autouse=True)
def as_cuda(monkeypatch):
    torch.manual_seed(0)
    if not ON_GPU:
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(devices, "Portable", lambda place: DEVICE)


FAR = {"device": "cuda" if ON_GPU else "mps"}


def assert_near(got, wanted, share):
    assert (got.cpu().float() - wanted).norm() <= share * wanted.norm()


def rotation_for(layout, size):
    angles = torch.outer(layout.positions.float(), torch.rand(size // 4))
    return Rotation(angles.cos(), angles.sin())


@pytest.mark.parametrize(
    ("shape", "segments", "period", "dtype"),
    [
        (Attention(2, 1, 16, 0.3), PACKED, 0, torch.float32),
        (Attention(2, 2, 24, 0.2, window=9, slopes=(0.5, 0.1)), SHARING, 0, torch.float32),
        (Attention(2, 1, 16, 0.3), SHARING, 0, torch.float16),
        (Attention(2, 1, 16, 0.3, window=200), (Segment(0, 330, 0, 330),), 0, torch.float32),
        (Attention(2, 1, 16, 0.3), SHARING, 12, torch.float32),
        (Attention(1, 1, 32, 0.2), PACKED, 16, torch.float16),
    ],
    ids=["packed", "window and slopes", "narrow", "unmasked tiles", "landmarks", "narrow landmarks"],
)
def test_attention_and_its_gradient(shape, segments, period, dtype):
    layout, results = Layout(segments, period), []
    counts = shape.heads + 2 * shape.kv_heads, shape.heads
    qkv, dy = (torch.randn(segments[-1].stop, heads * shape.head_size) for heads in counts)
    rotation = rotation_for(layout, shape.head_size)
    for ops, place, kind in (DEVICE.ops, DEVICE.place, dtype), (Ops(), "cpu", torch.float32):
        given = qkv.to(place, kind).clone().requires_grad_()
        mixed, _ = ops.attend(given, shape, layout, Rotation(*(part.to(place) for part in rotation)), None)
        results.append((mixed.detach(), *torch.autograd.grad(mixed, given, dy.to(place, kind))))
    for got, wanted in zip(*results, strict=True):
        assert_near(got, wanted, 1e-5 if dtype == torch.float32 else 3e-3)


@pytest.mark.parametrize("count", [1, 40])
def test_attention_to_a_cache(count):
    shape = Attention(4, 2, 16, 0.3, window=120)
    layout = Layout((Segment(0, count, 80, 170, 16, 64), Segment(count, count + 2, 176, 178)))
    qkv, stored, results = torch.randn(count + 2, 128), torch.randn(2, 2, 12, 16, 16), []
    rotation = rotation_for(layout, 32)
    for ops, place in (DEVICE.ops, DEVICE.place), (Ops(), "cpu"):
        keys, values = both = stored.to(place).clone()
        turns = Rotation(*(part.to(place) for part in rotation))
        results.append((ops.attend(qkv.to(place), shape, layout, turns, LayerCache(keys.mT, values))[0], both))
    for got, wanted in zip(*results, strict=True):
        assert_near(got, wanted, 1e-5)


@pytest.mark.parametrize("bits", [3, 4, 8, "nf4"])
def test_products_with_codes(bits):
    if bits == "nf4":
        coded = in_nf4(torch.randn(144, 128))
    else:
        words, groups = pack(torch.randint(2**bits, (128, 144)), bits), torch.randperm(128) // 64
        coded = Coded.on_grid(words, bits, torch.rand(2, 144), torch.randint(2**bits, (2, 144)), groups)
    weight, matrix = DEVICE.packed(coded), coded.widened()
    for precision, share in ("fp32", 1e-5), ("fp16", 3e-3):
        own = weight.multiplying_in(precision, None, True)
        for x in torch.randn(3, 128), torch.randn(20, 128):
            assert_near(own.multiply(x.to(DEVICE.place)), x @ matrix.T, share)
        assert_near(own.backward((dy := torch.randn(3, 144)).to(DEVICE.place)), dy @ matrix, share)


@pytest.mark.parametrize(("tokens", "width", "rank"), [(131, 192, 32), (3, 8256, 0), (0, 64, 16)])
def test_int8_products_with_ragged_tiles(tokens, width, rank):
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / 8
    x, gains = torch.randn(tokens, width), torch.rand(width) + 0.5
    values, scales = torch.randint(-127, 128, (192, width), dtype=torch.int8), torch.rand(192) / 1000
    thin, wide = torch.randn(tokens, rank), torch.randn(192, rank) / 8
    rotated = ((x * gains).unflatten(1, (-1, 64)) @ hadamard).flatten(1)
    steps = rotated.abs().amax(dim=1, keepdim=True) / 127
    wanted = (rotated / steps).round() * steps @ (values * scales[:, None]).T + thin @ wide.T
    got = int8.multiply_in_int8(*(part.to(DEVICE.place) for part in (x, gains, values, scales, thin, wide)))
    assert got.shape == wanted.shape
    assert_near(got, wanted, 5e-3 if ON_GPU else 1e-3)  # tensor cores rotate in 10 bits, and round a few the other way


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_projection_keeps_only_its_input_and_equals_the_reference(precision):
    matrix, x, dy, results = torch.randn(64, 128) / 11, torch.randn(40, 256) + 1, torch.randn(40, 64), []
    first, factors = Nonlinearity("silu", True), (torch.randn(128, 2, 4) / 11, torch.randn(64, 4))
    x[0, 128:] += 100 * torch.randn(128)  # as a first token has it
    calibration = Calibration.measure(Ops().activate(x, first), torch.arange(40) == 0)
    fast = DEVICE.int8(matrix, calibration, True, False) if precision == "int8" else DEVICE.floats(matrix, precision)
    for device, weight in (DEVICE, fast), (devices.CPU, devices.CPU.floats(matrix, "fp32")):
        linear, given, kept = Linear(weight), x.to(device.place).clone().requires_grad_(), []
        linear.lora = LowRank(*(one.clone() for one in factors), ((0, 16), (48, 64)), 0.5).to(device.place)
        with torch.autograd.graph.saved_tensors_hooks(lambda one, kept=kept: kept.append(one) or one, lambda one: one):
            y = (device.ops if device is DEVICE else Ops()).project(given, linear, first)
        if device is DEVICE:
            rows = [one for one in kept if one.shape[:1] == (40,) and one.data_ptr() != given.data_ptr()]
            assert sum(one.shape[1] for one in rows) <= 2 * 4  # LoRA's thin product
        gradients = torch.autograd.grad(y, [given, *linear.lora.parameters()], dy.to(y))
        results.append([y.detach()[1:], y.detach()[0], *gradients])
    for got, wanted in zip(*results, strict=True):
        assert_near(got, wanted, 0.02)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"landmarks": 15, "max_length": 64, "bits": 4, "precision": "fp16"}),
        ("gemma3", {"method": "full", "precision": "fp32"}),
    ],
    ids=str,
)
def test_training_follows_the_cpu(name, options, model_of, tmp_path, heard):
    options = options | {"steps": 2, "batch_size": 1, "callbacks": heard}
    train(model_of(name), tiny.PAIRS, tmp_path / "near", **options | {"device": "cpu", "precision": "fp32"})
    train(model_of(name), tiny.PAIRS, tmp_path / "far", **options | FAR)
    figures = [figure for step in heard.steps for figure in (step.loss, step.gradient_norm)]
    assert figures[4:] == pytest.approx(figures[:4], rel=5e-3)


def test_replayed_passes_write_what_the_cpu_does(llama, adapters):
    near, far = (homespun.load(llama, precision="fp32", **where) for where in ({"device": "cpu"}, FAR))
    answers = []
    for model in near, far:
        tuned = model.with_adapter(adapters / "tokens")
        requests = [IDS[:3].tolist(), IDS[:2].tolist(), homespun.Request(IDS.repeat(2).tolist(), model=tuned)]
        answers.append(list(homespun.generate_all(model, requests, max_tokens=2, ignore_end=True, logprobs=0)))
    for one, other in zip(*answers, strict=True):
        logprobs = [[entry.logprob for entry in result.outputs[0].logprobs] for result in (one, other)]
        assert one.outputs[0].token_ids == other.outputs[0].token_ids and logprobs[0] == pytest.approx(
            logprobs[1], abs=1e-4
        )
