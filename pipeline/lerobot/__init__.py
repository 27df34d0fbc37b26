"""Any data as LeRobot's samples, for its trainer or for a loop of one's own."""
