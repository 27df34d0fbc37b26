"""LeRobot's trainer on our loader, and the same batches for a loop of one's own."""
