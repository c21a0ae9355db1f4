"""Methods decide which weights a task uses and which it may change."""
