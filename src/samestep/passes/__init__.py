"""Changes to a one-device graph that are made before it is split."""
