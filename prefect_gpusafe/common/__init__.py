"""Small tools that every process may use. They know nothing of tasks, gangs or checkpoints."""
