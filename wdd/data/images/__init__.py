"""Labelled images: found, decoded once, checked, cached, and batched on the device."""
