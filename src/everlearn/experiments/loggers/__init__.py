"""Callbacks that log returns and diagnostics to TensorBoard and to experiment trackers."""
