"""Takes one task run through its attempts. It runs in the flow process, and needs neither Prefect nor Ray."""
