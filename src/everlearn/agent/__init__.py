"""The public `Agent`, its task records, and the files that it writes."""
