"""The verbs: the checks before work, seeding, progress and saving."""
