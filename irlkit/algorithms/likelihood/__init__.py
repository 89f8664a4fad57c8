"""The likelihoods that maxent maximises, their optimiser, and standard errors."""
