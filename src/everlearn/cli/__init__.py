"""The `everlearn` command: it parses, calls and prints."""
