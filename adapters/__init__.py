"""Everything that depends on the version of another library."""
