"""What the user asked for: the options, the target and the model."""
