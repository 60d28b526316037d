"""Tables and folders in, one validated cohort out; splits by person; the leak audit."""
