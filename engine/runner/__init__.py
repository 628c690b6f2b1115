"""Runs scheduled batches on the device."""
