"""A copy-on-write view of the files, for a script whose writes are not to reach the disk."""
