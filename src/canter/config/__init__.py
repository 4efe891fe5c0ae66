"""What defines a run: settings, presets and config files. Loads without PyTorch."""
