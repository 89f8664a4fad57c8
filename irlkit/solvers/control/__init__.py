"""Optimal control and search: choosing each action by looking ahead in a model."""
