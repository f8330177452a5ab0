"""The batches of a loop: from a dataset that it splits itself, or from a loader that the user has made."""
