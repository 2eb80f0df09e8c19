"""The tuned CPU path: Numba kernels, and `CpuOps`, which puts them behind the reference's interface."""
