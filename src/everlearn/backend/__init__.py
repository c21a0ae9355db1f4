"""Torch execution: graph capture, stacked modules, optimisers and devices."""
