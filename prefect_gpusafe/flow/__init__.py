"""The Prefect side, in the flow process."""
