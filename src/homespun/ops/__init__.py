"""The arithmetic that a decoder is made of: a plain reference, and tuned kernels for the CPU."""
