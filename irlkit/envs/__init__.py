"""Environments and their models."""
