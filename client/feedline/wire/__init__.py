"""Internal: what the client and the server must agree on, with both ends in one file."""
