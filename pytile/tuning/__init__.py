"""Fills in a spec's open fields by timing candidates, and keeps the results."""
