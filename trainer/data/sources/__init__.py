"""Locating data and listing its files: directories, archives, uploads, memory and the demo."""
