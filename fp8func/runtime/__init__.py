"""Runs a stage: by its plans in eager code, as two operators in compiled code, and by its parts anywhere else."""
