"""`--labels`: ground truth for the samples, and the task's own metric."""
