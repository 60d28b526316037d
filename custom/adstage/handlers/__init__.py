"""Ignite handlers: metrics, Grad-CAM, checkpoints, progress and MLflow."""
