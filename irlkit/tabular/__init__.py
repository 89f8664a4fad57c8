"""Finite MDPs: reading and estimating them, planning in them, and tabular policies and rewards."""
