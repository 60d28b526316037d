"""Prepared scans as MONAI samples: views, targets and augmentation."""
