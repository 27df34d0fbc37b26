"""Reading datasets as users have them: folders and zips of npz files."""
