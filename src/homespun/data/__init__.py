"""Files to rows, rows to samples, samples to tokens, and tokens to packed batches."""
