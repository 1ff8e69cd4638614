"""Programs to run from the root of a checkout, such as `python -m examples.train_gpt`."""
