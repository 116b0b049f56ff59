"""Compute, augment and cache features."""
