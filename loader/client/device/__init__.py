"""From a batch on the host to the trainer's framework and device."""
