"""The base model as named layers, and the networks that methods assemble from it."""
