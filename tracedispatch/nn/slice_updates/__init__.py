"""Writing a slice into a large array, such as a decoder's cache."""
