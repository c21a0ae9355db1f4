"""Experiments: their files, their runs, and their output directory."""
