"""A bundle as a CMake project in C. The files in c/ are copied, and those in templates/ filled."""
