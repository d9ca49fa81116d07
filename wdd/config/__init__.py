"""Config files and dotted flags, read without torch."""
