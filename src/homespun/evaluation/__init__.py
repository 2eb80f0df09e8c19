"""How well a model does on data: its loss, and whether its answers are right."""
