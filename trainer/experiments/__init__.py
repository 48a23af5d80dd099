"""Comparisons and studies: many trained models, reduced to a table and figures."""
