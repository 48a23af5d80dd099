"""Finding duplicate and related images, and keeping them out of the held-out splits."""
