"""A loader's state: writing it, checking it against a pipe, migrating and remixing it."""
