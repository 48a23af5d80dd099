"""Loading any data source into a `Dataset`."""
