"""TransformerEngine's arguments in, a job for the executor out. Its spellings end here."""
