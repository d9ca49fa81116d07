"""Timings of wdd beside stock PyTorch. docs/performance.md gives the method and the current figures."""
