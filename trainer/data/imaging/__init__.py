"""Decoding image files to 8-bit pixels, and identifying them by content."""
