"""What `hotlayers.spconv` and `hotlayers.functional` share."""
