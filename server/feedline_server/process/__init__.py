"""Starts, supervises and observes the server's processes."""
