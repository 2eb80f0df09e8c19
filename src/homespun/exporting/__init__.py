"""Writes a tuned model in the forms that other tools open, and reads each back to compare."""
