"""Each kind of mask checks its arguments and yields slices. Nothing else knows the kinds."""
