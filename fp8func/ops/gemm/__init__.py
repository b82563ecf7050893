"""Products of float8 matrices. Stages call `operators.py`, or `grouped.py` for experts."""
