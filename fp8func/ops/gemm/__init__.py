"""Products of float8 matrices. `operators.py` is the way in, and `grouped.py` is that for experts."""
