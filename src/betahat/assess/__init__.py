"""Tests, scores and comparisons of fits."""
