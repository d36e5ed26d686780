"""The heavy nodes behind a size that depends on the data, as a model of one fixed window."""
