"""`--max-length`: a decoder whose cache grows, as a model of fixed sizes for one token."""
