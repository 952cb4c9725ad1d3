"""Functions of broadcast arrays, element by element, and their gradients."""
