"""What `feedline.huggingface` gives."""
