"""Cross-validation, ablations, export and the demo. No config names these."""
