# What `Pipe`'s methods need of the code that builds on `Pipe`. Each name is imported at first use.
from feedline.pipes.frame_pipe import FramePipe as FramePipe
from feedline.preview.first_samples import of_pipe as of_pipe
from feedline.saving.save import save as save
