"""The direct kernel for the weights' gradient."""
