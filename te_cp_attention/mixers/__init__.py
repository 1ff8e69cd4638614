"""The layers that hybrid models put beside attention: convolutions and recurrences."""
