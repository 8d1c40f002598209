"""`Pipe.save`: running a pipe once, into a folder that later runs read."""
