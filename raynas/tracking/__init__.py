"""What a score depends on: digests of values and code, and the files and packages that are read."""
