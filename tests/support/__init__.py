"""What the tests share: cases, the oracle, ranks and stand-ins."""
