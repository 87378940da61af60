"""The lock under more load than it can serve, and beside failures that are not its holders'."""
