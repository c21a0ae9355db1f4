"""Execution of jobs on a Dask cluster."""
