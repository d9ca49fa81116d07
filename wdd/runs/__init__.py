"""A run's identity and files. This package is their only reader and writer."""
