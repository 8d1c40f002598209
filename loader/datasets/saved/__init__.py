"""The folder that `pipe.save` writes: Arrow files and a manifest. See docs/reference/saved-format.md."""
