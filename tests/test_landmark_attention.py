"""The arithmetic of landmarks: against the authors' golden vectors, and the kernels against the reference."""

import pytest
import safetensors
import torch
import torch.nn.functional as F

from homespun.ops.cpu import processor
from homespun.ops.cpu.ops import CpuOps
from homespun.ops.landmarks import BlockCache, Retrieval
from homespun.ops.layout import GROUP, Attention, LayerCache, Layout, Rotation, Segment, whole_groups
from homespun.ops.reference import Ops

CHOICES = ["per-token-head", "per-head", "per-token"]


def rotation_at(positions, half):
    angles = torch.outer(positions.float(), 10000 ** (-torch.arange(half) / half))
    return Rotation(angles.cos(), angles.sin())


def new_cache(shape, half, retrieval, blocks=40, dtype=torch.float32):
    """Full of NaN, as slots that were never filled may be."""
    groups, size = blocks * whole_groups(retrieval.period) // GROUP, shape.head_size
    sizes = (groups, size, GROUP), (groups, GROUP, size), (whole_groups(blocks) // GROUP, size, GROUP)
    keys, values, marks = (torch.full((shape.kv_heads, *one), torch.nan, dtype=dtype) for one in sizes)
    distances = rotation_at(torch.arange(retrieval.chunk + (retrieval.top + 1) * retrieval.period), half)
    return BlockCache(LayerCache(keys, values), marks, distances, retrieval)


def read(ops, qkv, shape, cache, cuts=(), first_slot=0):
    pieces = []
    for start, stop in zip([0, *cuts], [*cuts, len(qkv)], strict=True):
        layout = Layout((Segment(0, stop - start, first_slot, first_slot + stop),), cache.retrieval.period)
        pieces.append(ops.attend(qkv[start:stop], shape, layout, None, cache)[0])
    return torch.cat(pieces)


class Golden:
    """Heads are padded with zeros to 16 channels, which is what the kernels take."""

    def __init__(self, shared_data, number):
        with safetensors.safe_open(shared_data / f"landmark/case_{number}.safetensors", "pt") as file:
            names = file.keys()
            self.tensors = {name: file.get_tensor(name) for name in names}
        self.batch, heads, self.length, self.size = self.tensors["q"].shape
        self.shape = Attention(heads, heads, 16, self.size**-0.5)
        self.period = int(self.tensors["is_landmark"].int().argmax()) + 1

    def rows(self, *names):
        joined = torch.cat([self.tensors[name] for name in names], dim=1).float()
        return F.pad(joined, (0, 16 - self.size)).transpose(1, 2).flatten(2).flatten(0, 1)


@pytest.mark.parametrize("ops", [Ops(), CpuOps()], ids=["reference", "kernel"])
@pytest.mark.parametrize("number", [1, 2, 3])
def test_golden_outputs_and_gradients(number, ops, shared_data):
    case = Golden(shared_data, number)
    qkv, starts = case.rows("q", "k", "v").requires_grad_(), range(0, case.batch * case.length, case.length)
    layout = Layout(tuple(Segment(*(start, start + case.length) * 2) for start in starts), case.period)
    mixed, _ = ops.attend(qkv, case.shape, layout, None, None)
    mixed.backward(case.rows("grad_output"))
    torch.testing.assert_close(mixed, case.rows("output"), atol=1e-5, rtol=0)
    torch.testing.assert_close(qkv.grad, case.rows("grad_q", "grad_k", "grad_v"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("ops", [Ops(), CpuOps()], ids=["reference", "kernel"])
@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize(("number", "top", "chunk"), [(1, 2, 15), (2, 3, 32)])
def test_golden_retrieval(number, top, chunk, choice, ops, shared_data):
    case = Golden(shared_data, number)
    wanted = case.rows(f"retrieval_{choice.replace('-', '_')}").split(case.length)
    for qkv, own in zip(case.rows("q", "k", "v").split(case.length), wanted, strict=True):
        cache = new_cache(case.shape, case.size // 2, Retrieval(case.period, top, chunk, choice))
        torch.testing.assert_close(read(ops, qkv, case.shape, cache), own, atol=1e-5, rtol=0)


def random_qkv(tokens, shape):
    return torch.randn(tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_size, generator=torch.manual_seed(0))


@pytest.mark.parametrize("period", [2, 17, 64, 130])
def test_the_training_kernel_with_a_shared_opening(period):
    shape, shared = Attention(6, 2, 32, 0.6), 2 * period
    ends = shared, shared + 1, shared + 300
    others = (Segment(start, stop, start, stop, 0, shared) for start, stop in zip(ends, ends[1:], strict=False))  # noqa: RUF007
    layout = Layout((Segment(0, shared, 0, shared), *others), period)
    qkv, results = random_qkv(ends[-1], shape).requires_grad_(), []
    for ops in CpuOps(), Ops():
        mixed, _ = ops.attend(qkv, shape, layout, rotation_at(layout.positions, 8), None)
        results.append([mixed, *torch.autograd.grad(mixed, qkv, qkv.detach()[:, -mixed.shape[1] :])])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize(("period", "top", "chunk"), [(5, 3, 2), (20, 1, 1), (64, 4, 3)])
def test_the_retrieval_kernel(period, top, chunk, choice):
    shape, retrieval = Attention(6, 2, 32, 0.3), Retrieval(period, top, chunk * period, choice)
    qkv, cuts = random_qkv(min(37 * period + 3, 700), shape), [chunk * period, 3 * chunk * period + 1]
    got, wanted = (
        read(ops, qkv, shape, new_cache(shape, 8, retrieval, 48), cuts, 7 * period) for ops in (CpuOps(), Ops())
    )
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32] + [torch.float16] * processor.NATIVE_FP16)
@pytest.mark.parametrize("choice", ["per-token-head", "per-token"])
def test_retrieval_is_the_same_however_the_text_is_cut_or_shared(choice, dtype):
    shape, retrieval = Attention(3, 1, 16, 0.3), Retrieval(8, 2, 24, choice)
    qkv, cache = random_qkv(230, shape), new_cache(shape, 8, retrieval, 64, dtype)
    whole = read(CpuOps(), qkv, shape, cache, first_slot=24)
    for cuts in [1, 7, 8, 50, 101], range(1, 230):
        assert torch.equal(read(CpuOps(), qkv, shape, new_cache(shape, 8, retrieval, 64, dtype), cuts), whole)
    layout = Layout((Segment(0, 78, 320, 398, 24, 24 + 152),), 8)
    assert torch.equal(CpuOps().attend(qkv[152:], shape, layout, None, cache)[0], whole[152:])


@pytest.mark.parametrize("ops", [Ops(), CpuOps()], ids=["reference", "kernel"])
@pytest.mark.parametrize("choice", CHOICES)
def test_with_all_blocks_retrieved_decoding_is_the_attention_of_training(choice, ops):
    shape, layout = Attention(4, 2, 16, 0.4), Layout((Segment(0, 60, 0, 60),), 7)
    qkv = random_qkv(60, shape)
    wanted, _ = Ops().attend(qkv, shape, layout, rotation_at(layout.positions, 8), None)
    got = read(ops, qkv, shape, new_cache(shape, 8, Retrieval(7, 8, 14, choice)), range(20, 60))
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-4)
