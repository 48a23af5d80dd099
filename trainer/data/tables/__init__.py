"""Parsing label tables, and interpreting their columns."""
