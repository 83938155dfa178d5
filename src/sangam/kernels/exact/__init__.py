"""Float32 operations whose results do not depend on the order of their sums."""
