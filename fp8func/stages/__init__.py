"""The mathematics. Start with `linear.py`. A stage knows nothing of autograd, of plans, or of the device."""
