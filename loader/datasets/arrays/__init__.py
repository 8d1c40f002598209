"""Formats that store arrays: tokens, .npy, IDX and MNIST."""
