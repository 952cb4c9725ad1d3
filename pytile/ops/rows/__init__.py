"""Operators along the last axis: norms, softmax and cross-entropy, and their gradients."""
