"""What is fitted around a network: numeric weights, the linear model, fusion and calibration."""
