"""What runs a plan: the ring, Ulysses, their transport, and the operator around them."""
