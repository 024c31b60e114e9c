"""Users' own Python, which runs in child processes."""
