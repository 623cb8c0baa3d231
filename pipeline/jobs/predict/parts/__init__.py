"""A predict job whose output is a folder: each part is read, run and written by whoever computes it."""
