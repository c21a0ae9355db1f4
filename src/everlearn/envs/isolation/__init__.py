"""Env state that the episode seed does not control, and how instances are kept independent."""
