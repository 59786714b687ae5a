"""Bytes that outlive a process: the cache, the files of a model, and the container of a saved one."""
