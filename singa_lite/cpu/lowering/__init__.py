"""From a graph to a list of launches: layout, fusion, and a planner for each primitive."""
