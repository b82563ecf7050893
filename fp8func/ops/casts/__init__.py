"""Casts to float8. Stages call `operators.py`, which chooses between the kernels and `reference.py`."""
