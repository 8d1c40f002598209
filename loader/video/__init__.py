"""Clips and single frames from video files. It needs the extra `video`."""

from feedline.video.clip import Clip
from feedline.video.frames import Frames

__all__ = ["Clip", "Frames"]
