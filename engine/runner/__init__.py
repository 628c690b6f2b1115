"""Runs plans on the device."""
