"""Groups, metrics and intervals, in NumPy alone."""
