"""One file per method. `registry` finds them by their file names."""
