"""Routes into training frameworks. Each module imports its framework only when used."""
