"""Where a task run's GPU time went, and what slowed it. All of it has no effects, and is told the time."""
