"""The frozen fit: its tables, predictions, printout and file."""
