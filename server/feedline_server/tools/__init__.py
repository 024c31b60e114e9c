"""What bench, preview, check and index do, apart from their flags and output."""
