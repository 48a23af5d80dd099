"""The sidebar: which models to show, and training new ones."""
