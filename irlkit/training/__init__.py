"""The training loop, and what every algorithm uses with it: checkpoints, early stopping and model selection."""
