"""Formats with a sample on each line of text."""
