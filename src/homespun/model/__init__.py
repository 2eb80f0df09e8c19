"""The decoder, the families that it can be, and how one is loaded."""
