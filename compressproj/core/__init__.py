"""Values, shapes, `theta` and files. Nothing here knows a structure."""
