"""What is trained, and how an adapter goes onto a network and comes off it."""
