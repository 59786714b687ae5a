"""A plan as data. This is all of the planner that a target has to read."""
