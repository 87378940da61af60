"""What a lock is, whatever stores it. Nothing here imports Redis."""
