"""From a stored conversation to its tokens under a model's template, and to their labels."""
