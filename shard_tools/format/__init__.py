"""What a dataset is: its manifest, its tables, its chunk index, and `Split`, which opens one."""
