"""From results to defaults and docs."""
