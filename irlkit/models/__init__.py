"""Policies, rewards, feature maps and the networks inside them."""
