"""The trainer's side: `Loader`, its cursor, and its link to the workers."""
