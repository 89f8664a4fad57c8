"""Finite models: where they come from, exact planning in them, and policies and rewards over their states."""
