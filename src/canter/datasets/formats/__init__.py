"""Readers and writers of datasets, a file for each format."""
