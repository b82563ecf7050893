"""Kernels for the small steps around attention, each of which costs the host more than the GPU."""
