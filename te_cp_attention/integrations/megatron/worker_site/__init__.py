"""On the PYTHONPATH of worker processes while the switch is on. See `workers.py`."""
