"""What the user's code reaches: functions, globals and generators. Loads without PyTorch."""
