"""Casts to float8. `operators.py` is the way in, and chooses between the kernels and `reference.py`."""
