"""The jobs of the Audit page, which call the Python API and store what the page shows."""
