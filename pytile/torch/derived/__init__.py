"""`pytile.torch.function`: a rule for each operator, and what makes a rule an op of PyTorch's."""
