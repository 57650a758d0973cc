"""What the user asked the Trainer for: options, models and losses, and their state."""
