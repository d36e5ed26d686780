"""Changes to a model for its target: equal forms, int8, and parts for each device."""
