"""Runs a binary: the device and its drivers, arrays in its memory, and the launches of each call."""
