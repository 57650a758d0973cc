"""Writing safely, to disks and to object stores."""
