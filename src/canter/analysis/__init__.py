"""Statistics, reports and plots, read from run folders."""
