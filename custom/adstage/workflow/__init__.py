"""What the configs call to plan and run a job, and how Python runs the configs."""
