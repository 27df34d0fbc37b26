"""Evaluate a policy from recorded start states, in parallel processes and over ranks."""
