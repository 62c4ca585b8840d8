"""The part of the original's transformer tools that libraries need to run a model."""
