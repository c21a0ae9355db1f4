"""What identifies a task: its bound values, their fingerprint, and a digest of its code."""
