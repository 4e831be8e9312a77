"""A program of the user's as a trial: its command line, its process and its output."""
