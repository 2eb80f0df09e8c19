"""The one generation loop, and the functions that give it prompts."""
