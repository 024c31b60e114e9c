"""What each op means and draws, for every backend alike."""
