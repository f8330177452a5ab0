"""The prefect-gpusafe command. Exit status: 0 if all is well, 1 for a finding, 2 if it could not tell."""
