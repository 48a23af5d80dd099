"""Utilities that every other package uses: files, caches, limits, progress and errors."""
