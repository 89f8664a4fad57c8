"""Policies in other tools' formats."""
