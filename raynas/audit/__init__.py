"""`raynas audit`: whether cheap scores rank networks as real training does."""
