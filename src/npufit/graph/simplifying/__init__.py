"""The one plain form that each model is brought into."""
