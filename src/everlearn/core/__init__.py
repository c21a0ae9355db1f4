"""Plain data, errors and utilities. Nothing here imports torch or Gymnasium."""
