"""Any data as samples with LeRobot's keys. The trainers' launchers share this, and it needs none of them."""
