"""From a mask and a layout to one rank's program. Integers only: no tensor, device or group."""
