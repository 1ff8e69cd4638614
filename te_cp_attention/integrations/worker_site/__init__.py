"""On the PYTHONPATH of worker processes while a switch is on. See `workers.py`."""
