"""Any input as batches of named columns, and who runs a pass over them."""
