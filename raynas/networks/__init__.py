"""Working with one `nn.Module`: copying it, counting its MACs, storing it and exporting it."""
