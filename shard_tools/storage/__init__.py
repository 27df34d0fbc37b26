"""Local and remote bytes, with retries and a disk cache."""
