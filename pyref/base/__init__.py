"""What every program may need: errors, source lines, tensor files, and the usual names of settings."""
