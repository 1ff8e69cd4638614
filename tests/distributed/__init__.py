"""The module and the commands on several ranks: real processes, or threads."""
