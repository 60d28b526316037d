"""Reading scans, and taking T1w and BOLD to template space with quality control."""
