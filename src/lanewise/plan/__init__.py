"""A compiled model as plain data, and what runs it. Nothing here knows of graphs, operators or file formats."""
