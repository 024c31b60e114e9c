"""What the ops decide for a batch. Each type of field then applies that in its own way."""
