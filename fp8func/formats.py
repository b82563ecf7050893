"""The float8 formats. Everything that depends on the format is in its row."""

from typing import NamedTuple

import torch


class Format(NamedTuple):
    dtype: torch.dtype
    largest: float
    # How many times too large a predicted scale may be. Beyond 4x, e4m3 measurably hurts small language models.
    slack: float
    code: int  # checkpoints store this, so it must never change
    cuda_type: int  # cudaDataType, from library_types.h


FORMATS = {
    "e4m3": Format(torch.float8_e4m3fn, 448.0, 2.0**2, 0, 28),
    "e5m2": Format(torch.float8_e5m2, 57344.0, 2.0**8, 1, 29),
}
NAMES = {row.dtype: name for name, row in FORMATS.items()}
