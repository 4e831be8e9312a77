"""Files, signals, the terminal and settings of the process. Nothing here knows of searches."""
