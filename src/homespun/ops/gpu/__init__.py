"""For NVIDIA's GPUs: the reference ops under torch.compile, and Triton kernels for what that cannot fuse."""
