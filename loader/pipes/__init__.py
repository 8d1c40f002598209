"""The pipe graph: its nodes, and `Pipe`, the face that users see."""
