"""What the methods that plan in a model share: finding the model, and placing the demonstrations in it."""
