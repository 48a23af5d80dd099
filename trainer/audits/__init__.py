"""Evaluation, diagnosis and stress tests of any model, through the `Predictor` interface."""
