"""The utilities that every other part uses: errors, files, flags, imports, processes, the log."""
