"""The cases, in a table for each family of operators and for each kind of small graph."""
