"""Operators that combine many elements into few: reductions, top-k and pooling, and their gradients."""
