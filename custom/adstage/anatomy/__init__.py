"""Segmentation, volumes, reference ranges and change between visits."""
