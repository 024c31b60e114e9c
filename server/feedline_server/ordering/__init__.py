"""From an epoch and a position to a record. Nothing here reads a sample."""
