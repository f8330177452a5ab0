"""Runs on each node of a gang, below the agent, with neither Ray nor Prefect."""
