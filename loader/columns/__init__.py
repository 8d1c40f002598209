"""The forms in which many elements travel together."""
