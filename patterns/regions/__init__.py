"""What the bodies of branch and loop operators share."""
