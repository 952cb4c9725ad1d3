"""The one representation of a kernel that is both simulated and printed. Private."""
