"""`Data`, the built-in data sets, and deciding what task the targets describe."""
