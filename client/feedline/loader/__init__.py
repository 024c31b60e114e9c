"""Internal: the parts of `feedline.Loader`."""
