"""Runs in a rank, with neither Ray nor Prefect."""
