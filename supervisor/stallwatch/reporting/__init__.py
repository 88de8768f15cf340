"""What people and monitoring systems are told."""
