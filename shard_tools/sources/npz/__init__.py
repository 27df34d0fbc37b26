"""Folders and archives of npz files: a file per frame, as CALVIN has, or whole episodes."""
