"""Frames to tensors: buffers, devices, padding and collation."""
