"""Model directories, their cards, predictions, swaps and exports. Nothing here imports torch."""
