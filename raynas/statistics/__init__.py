"""Parameters, MACs and activations of one network, layer by layer."""
