"""Runs: what a fit gives, and the folder that keeps it."""
