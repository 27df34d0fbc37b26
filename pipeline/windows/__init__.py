"""What a window is: its frames, outputs and labels. Pure NumPy."""
