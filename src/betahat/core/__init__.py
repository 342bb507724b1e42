"""Errors, notes, limits and threads: what every other layer needs."""
