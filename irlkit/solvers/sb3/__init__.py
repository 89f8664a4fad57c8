"""Stable-Baselines3 as solvers. Its networks and updates are used as they are, on experience that irlkit collects."""
