"""What a fitted reward predicts in a changed world, with intervals."""
