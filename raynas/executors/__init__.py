"""Running a controller's candidates: in this process, or on Ray."""
