"""What the processor that Numba compiles for can do, and the tile shapes that follow from it."""

import llvmlite.binding as llvm
from numba import config

_named = config.CPU_FEATURES if config.CPU_FEATURES is not None else llvm.get_host_cpu_features().flatten()
FEATURES = frozenset(feature[1:] for feature in _named.split(",") if feature.startswith("+"))

AVX512 = {"avx512f", "avx512bw"} <= FEATURES
NATIVE_BF16 = bool({"avx512bf16", "amx-bf16", "bf16"} & FEATURES)
BF16_PAIRS = AVX512 and "avx512bf16" in FEATURES  # one instruction multiplies two pairs, and adds both in fp32
BEATS_TORCH_IN_FP32 = AVX512 and "sse4a" in FEATURES  # only AMD has that
NATIVE_FP16 = bool({"f16c", "neon"} & FEATURES)  # to convert, not to multiply

# How bytes are multiplied. "portable" is right anywhere, and too slow for `auto` to choose.
if ("avx512vnni" if AVX512 else "avxvnni") in FEATURES:
    BYTE_PRODUCT = "vnni"
elif "avx2" in FEATURES:
    BYTE_PRODUCT = "pairs"
elif "dotprod" in FEATURES:
    BYTE_PRODUCT = "sdot"
else:
    BYTE_PRODUCT = "portable"

REGISTER_BITS = 512 if AVX512 else 256 if "avx2" in FEATURES else 128
LANES = 16  # floats in a vector, which LLVM spreads over one, two or four registers
ROWS = 12 if AVX512 else 6  # of a tile: its sums take three quarters of the registers
HEIGHTS = (1, ROWS // 3, 2 * ROWS // 3, ROWS)  # of the int8 tiles that there is code for
STRIP_HEIGHTS = (8, 8, 8, 6) if AVX512 else (ROWS,)  # of float tiles that are 1, 2, ... vectors wide
PANEL = 32 if AVX512 else 16  # columns of an int8 tile

DESCRIPTION = {
    "vnni": "AVX-512 VNNI" if AVX512 else "AVX-VNNI",
    "pairs": "AVX-512" if AVX512 else "AVX2",
    "sdot": "Arm dot products",
    "portable": "no int8 instructions",
}[BYTE_PRODUCT]
