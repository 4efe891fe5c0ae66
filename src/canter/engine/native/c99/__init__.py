"""The same compiler with another target: portable C99 in float32, with no runtime."""
