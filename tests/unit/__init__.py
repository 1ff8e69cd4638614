"""One part at a time, in the test's own process wherever it can be."""
