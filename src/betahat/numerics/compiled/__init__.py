"""Numba kernels. Importing these takes about half a second, so only large inputs do."""
