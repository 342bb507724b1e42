"""Equations with parameters, linear in them or not."""
