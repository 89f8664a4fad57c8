"""Rewards and planning on the rows of a log, by regression, with no table and no simulator."""
