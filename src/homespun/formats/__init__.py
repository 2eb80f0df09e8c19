"""Other tools' files, to and from plain tensors."""
