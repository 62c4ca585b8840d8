"""Assigning nodes to back ends, following shapes, and running."""
