"""What any part may need: the bounded cache, atomic files, timing, and comparing arrays."""
