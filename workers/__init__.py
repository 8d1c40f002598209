"""The processes that run a job: workers, their supervisor, and the pool that starts them."""
