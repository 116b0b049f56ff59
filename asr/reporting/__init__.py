"""What a run tells its user: log lines, the progress bar and the timing report."""
