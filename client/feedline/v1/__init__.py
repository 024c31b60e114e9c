"""Generated from proto/feedline/v1 by `make stubs`."""
