"""For TPUs, by way of JAX."""
