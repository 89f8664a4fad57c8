"""Demonstrations: in memory, on disk, and in other tools' formats."""
