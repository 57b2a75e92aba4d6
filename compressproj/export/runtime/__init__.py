"""The export for compressproj's own runtime: its format, its int8, and running its file."""
