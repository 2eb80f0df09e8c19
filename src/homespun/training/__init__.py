"""The one training loop, and what surrounds it: precision, memory, checkpoints and the report."""
