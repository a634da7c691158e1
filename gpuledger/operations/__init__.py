"""Operating an installation: its keys, backups, clock steps and `doctor`."""
