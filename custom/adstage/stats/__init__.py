"""Scores by scan, figures with intervals, and baselines."""
