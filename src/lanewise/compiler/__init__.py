"""From a graph to what runs it: the passes, placing nodes on back ends, and joining the back ends' programs."""
