"""What the selftest runs. Each module lists its cases for a target, and `catalogue` has them all."""
