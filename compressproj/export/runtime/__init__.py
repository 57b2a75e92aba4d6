"""The export for the runtime of compressproj."""
