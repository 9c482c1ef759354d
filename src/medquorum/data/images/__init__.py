"""Images. Only the readers of single formats need the `imaging` extra, and each is imported on first use."""
