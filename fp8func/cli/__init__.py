"""The commands of ``python -m fp8func``."""
