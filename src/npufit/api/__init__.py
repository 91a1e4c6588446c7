"""What `npufit.check` and its siblings do, a module each. The command line calls the same functions."""
