"""What a step and a validation measure, and where it is sent."""
