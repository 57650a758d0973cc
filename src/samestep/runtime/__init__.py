"""Running a one-device function on several devices."""
