"""Reports as they reach the reader: printed, in a notebook, or as a file with its figures."""
