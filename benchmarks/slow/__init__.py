"""Slow storage: reads that wait 30 ms, and the start of a second loader."""
