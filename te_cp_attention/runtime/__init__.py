"""The torch operator, and the interpreter that runs a program behind it."""
