"""The version of the client and the server, which are released together."""

__version__ = "0.2.0"
