"""A task run's artifacts. Only the publisher needs Prefect."""
