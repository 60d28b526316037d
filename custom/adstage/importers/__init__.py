"""From a download and its tables to a cohort table."""
