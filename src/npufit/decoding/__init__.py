"""The tail that turns a model's outputs into a result: finding it, and making it a program."""
