"""The primitives, the lease, and the blocks that a loss cancels."""
