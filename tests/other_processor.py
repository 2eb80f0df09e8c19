"""Run by test_processors.py, in a process whose Numba has been told of another processor.

run        the kernel tests as they are
imitate    the same with AVX-512's tiles, and VNNI's one instruction spelt out in plain IR
compile    every kernel for a processor that this is not; prints the assembly
"""

import inspect
import sys
from pathlib import Path

import numba
import pytest
import torch
from llvmlite import ir

from homespun.ops.cpu import jit, processor


def run():
    sys.exit(pytest.main([str(Path(__file__).with_name("test_kernels.py")), "-qx", "-p", "no:cacheprovider"]))


def imitate():
    processor.BYTE_PRODUCT, processor.REGISTER_BITS, processor.ROWS, processor.PANEL = "vnni", 512, 12, 32
    processor.HEIGHTS, processor.STRIP_HEIGHTS = (1, 4, 8, 12), (8, 8, 8, 6)
    from homespun.ops.cpu import byte_tiles, nibble_product, simd

    def dot(builder, sums, unsigned, signed):
        wide = ir.VectorType(simd.I32, 64)
        products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
        for byte in range(4):
            sums = builder.add(sums, simd.pick(builder, products, range(byte, 64, 4)))
        return sums

    byte_tiles._dot, byte_tiles._in_order = dot, lambda builder, value: value
    nibble_product.FEATURES = ()  # so that codes are looked up in plain IR too
    run()


def compile():
    kernel = jit.kernel

    def only_compiled(function):
        write = inspect.getclosurevars(kernel(function)).nonlocals["write"]

        def launch(*arguments):
            if (signature := (numba.int64[:, ::1], numba.typeof(arguments))) not in write.overloads:
                write.compile(signature)
                print(write.inspect_asm(signature))

        return launch

    jit.kernel = only_compiled
    from homespun.model.packing import in_nf4, packed
    from homespun.ops.calibration import Calibration
    from homespun.ops.cpu import probe
    from homespun.ops.cpu.ops import CpuOps
    from homespun.ops.layers import FloatWeight, Head, TokenTable, frozen
    from homespun.ops.layout import Attention, LayerCache, Layout, Segment

    probe.int8_is_right()
    weight, calibration = packed(in_nf4(torch.ones(16, 64))), Calibration(*torch.ones(3, 64))
    for form in weight.for_training, weight.for_inference:
        form(calibration)(torch.ones(1, 64))
    qkv, matrix = torch.zeros(4, 48, requires_grad=True), frozen(torch.zeros(32, 16))
    mixed, _ = CpuOps().attend(qkv, Attention(1, 1, 16, 1.0), Layout((Segment(0, 4, 0, 4),)), None, None)
    CpuOps().score(mixed, Head(TokenTable(matrix), 32, FloatWeight(matrix)), torch.arange(4)).backward()
    cache = LayerCache(*torch.zeros(2, 1, 1, 16, 16).half())
    CpuOps().attend(qkv, Attention(1, 1, 16, 1.0), Layout((Segment(0, 4, 0, 4),)), None, cache)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
