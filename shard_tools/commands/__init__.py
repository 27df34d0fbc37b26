"""The command line, and what its commands do to a finished dataset."""
