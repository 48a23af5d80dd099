"""Shortcut detection without bias labels or torch. docs/shortcuts.md explains the method."""
