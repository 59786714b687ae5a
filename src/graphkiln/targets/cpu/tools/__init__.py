"""Looks into a run: guard pages, a trace of each thread, and the roofline of the machine."""
