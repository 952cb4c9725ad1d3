"""A mixture of experts: choosing the experts, sorting the tokens by expert, and moving their rows."""
