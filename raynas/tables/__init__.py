"""Tables of results: reading, importing and comparing them."""
