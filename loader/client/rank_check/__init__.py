"""The check that all ranks take their shares from one stream."""
