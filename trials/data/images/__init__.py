"""Reading, decoding and augmenting the images of the built-in data sets."""
