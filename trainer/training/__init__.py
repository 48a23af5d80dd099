"""The training stages, from a `TrainConfig` to saved models. `pipeline` runs them in order."""
