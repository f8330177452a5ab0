"""A rehearsal: the first steps of a task, with and without restarts."""
