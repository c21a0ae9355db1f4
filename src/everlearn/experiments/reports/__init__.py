"""Reports on experiments: one HTML page, with its figures and tables as files."""
