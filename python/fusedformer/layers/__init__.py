"""A Transformer layer as one typed value, and the ways of running it."""
