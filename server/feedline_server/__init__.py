"""Feedline's server. Internal: its public interface is the `feedline` command and the RPCs."""
