"""What crosses a process boundary: messages, samples, sockets and shared memory."""
