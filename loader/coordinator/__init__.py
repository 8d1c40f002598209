"""The coordinator: a state machine that hands out work, and the process around it."""
