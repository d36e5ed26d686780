"""int8: value ranges, the QDQ form, and the layers that cannot bear it."""
