"""Fixed maxima and masks, written into the source."""
