"""What is learnt from the data, and how a batch becomes a block of numbers."""
