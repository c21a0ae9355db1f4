"""Grow: warm-start from a stored policy, train all weights, then compress. See docs/grow.md."""
