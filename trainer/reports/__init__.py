"""Charts, which the dashboard draws too, and the HTML report."""
