"""A small PyBullet table that keeps the contract of CALVIN's simulator. It is not CALVIN's benchmark."""
