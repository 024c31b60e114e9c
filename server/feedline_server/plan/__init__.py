"""Which sample stands at each position, and which positions a shard holds. Pure."""
