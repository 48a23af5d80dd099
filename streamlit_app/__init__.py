"""The dashboard: pages and charts over the `trainer` package."""
