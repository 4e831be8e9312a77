"""DARTS (Liu et al., 2019): genotypes, their networks, and two spaces of them."""
