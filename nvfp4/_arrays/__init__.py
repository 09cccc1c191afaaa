"""Arrays of any library, on the host or a GPU, seen as one kind of strided view."""
