"""Reading datasets as users have them. `source` is the interface, and `table` lists the formats."""
