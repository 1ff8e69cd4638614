"""Single-device attention kernels behind one protocol, and the choice between them."""
