"""What the processes say to each other, and the means by which they say it."""
