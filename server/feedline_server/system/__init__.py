"""What every layer needs of the host: cancellation, progress, child processes and sockets."""
