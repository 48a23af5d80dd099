"""Removing the found shortcuts from a model that Evenhand did not train."""
