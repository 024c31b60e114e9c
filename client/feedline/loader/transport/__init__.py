"""The sockets, threads and clocks around the Loader's state machines."""
