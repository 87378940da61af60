"""The primitives for threads. Each call waits while the background loop does the work."""
