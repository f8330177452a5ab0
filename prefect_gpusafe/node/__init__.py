"""Runs on each node of a gang, from the agent down, with neither Ray nor Prefect."""
