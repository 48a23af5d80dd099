"""Zero-shot naming and labelling with an image-text model, which is downloaded on request."""
