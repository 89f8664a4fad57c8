"""The entry points, with the checks that come before any work."""
