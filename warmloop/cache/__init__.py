"""Pure cache decisions: hints, lifetimes, keep-alive and miss diagnosis."""
