"""The deterministic side. No I/O and no vendor SDK."""
