"""What the client and the server both know of a pipeline's messages."""
