"""What attaches to MONAI's engines: evaluation by scan, metrics, Grad-CAM, checkpoints, progress and MLflow."""
