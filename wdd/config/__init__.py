"""Config files and dotted flags in, one frozen `RunConfig` out. Nothing here needs torch."""
