"""What every other part stands on: errors, files, imports, processes and the log."""
