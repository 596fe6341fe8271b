"""Host utilities: the memory limit, and atomic writes of files and folders."""
