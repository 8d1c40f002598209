"""Feedline."""
