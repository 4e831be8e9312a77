"""Training one network, and measuring it on the validation split."""
