"""The loop of `current_rank().resumable()`. Importing its modules imports torch."""
