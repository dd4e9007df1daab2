"""Storage, locks and the console."""
