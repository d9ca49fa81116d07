"""Finds and checks the weight decay of any optimizer. Needs only torch and numpy."""
