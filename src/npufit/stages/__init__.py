"""The commands, and the steps that they share."""
