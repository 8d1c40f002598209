"""Digests of all that a pipe reaches, by which pipes are told apart."""
