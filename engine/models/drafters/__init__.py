"""Models that draft for a target."""
