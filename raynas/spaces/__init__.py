"""What can be searched: choices, the networks they describe, and those networks' costs."""
