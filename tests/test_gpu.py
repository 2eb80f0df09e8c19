"""The Triton kernels: that they equal the reference, and that they compile for the cards that people have."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from homespun.ops.calibration import Calibration
from homespun.ops.layout import Attention, LayerCache, Layout, Rotation, Segment

triton = pytest.importorskip("triton")

LEAST_SHARED_MEMORY = 99 * 1024  # that a block can have on any card from sm_80 on


def test_kernels_and_compiled_ops_equal_the_reference():
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "--tb=short", Path(__file__).with_name("gpu_kernels.py")]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout[-6000:]


class Compiler:
    """Stands for a kernel, and compiles it for the very arguments that it is launched with."""

    def __init__(self, kernel, capability):
        from triton.backends.compiler import GPUTarget

        self.kernel, self.target, self.compiled = kernel, GPUTarget("cuda", capability, 32), []

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **options):
        backend = triton.compiler.make_backend(self.target)
        bind = triton.runtime.jit.create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        parsed, *described = self.kernel._pack_args(backend, options, *bind(*arguments, **options))
        source = triton.compiler.ASTSource(self.kernel, *described)
        self.compiled.append(triton.compile(source, target=self.target, options=parsed.__dict__))


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, monkeypatch):
    from homespun.ops.gpu import attention, attention_kernels, codes, int8

    compilers = []
    for module in attention_kernels, codes, int8:
        for name, kernel in list(vars(module).items()):
            if isinstance(kernel, triton.JITFunction) and not name.startswith("_"):
                compilers.append(Compiler(kernel, capability))
                monkeypatch.setattr(module, name, compilers[-1])

    shape = Attention(4, 1, 128, 0.1)
    for tokens, period in (128, 0), (128, 64), (1, 0):
        qkv, rotation = torch.zeros(tokens, 768).bfloat16(), Rotation(*torch.zeros(2, tokens, 64))
        keys, values = torch.zeros(2, 1, 1, 16, 128).bfloat16()
        layout, cache = Layout((Segment(0, tokens, 0, tokens),), period), LayerCache(keys.mT, values)
        if tokens == 1:
            attention.attend(qkv, shape, layout, rotation, cache)
        else:
            attention.attend(qkv.requires_grad_(), shape, layout, rotation, None).sum().backward()
    calibration = Calibration.measure(x := torch.randn(32, 128), torch.arange(32) == 0)
    int8.TensorCoreWeight(torch.zeros(256, 128).bfloat16(), calibration, False).multiply(x)
    for levels in None, torch.zeros(16):
        words, scales, numbers = torch.zeros(16, 256).int(), torch.zeros(1, 256), torch.zeros(128).int()
        weight = codes.CodedWeight(words, scales, scales, numbers[:4], levels, numbers)
        for rows in 1, 32:
            weight.multiplying_in("bf16", None, False).multiply(torch.zeros(rows, 128))
    for compiler in compilers:
        assert compiler.compiled, compiler.kernel
        assert all(one.asm["cubin"] and one.metadata.shared <= LEAST_SHARED_MEMORY for one in compiler.compiled)
