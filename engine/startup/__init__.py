"""From a config to a running engine, or to a capacity plan. The only place that wires parts together."""
