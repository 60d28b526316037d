"""Baselines, calibration, the results of a run, cross-validation and ablations."""
