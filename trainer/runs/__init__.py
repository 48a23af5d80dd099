"""Training runs and background jobs. A job is a process that communicates through a directory."""
