"""From a pipeline and ids to a batch, with no gRPC."""
