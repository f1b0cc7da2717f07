"""The typed, versioned data that goes into history."""
