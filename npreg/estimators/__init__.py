"""The public functions, with a file or a folder for each."""
