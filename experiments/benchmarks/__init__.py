"""`compressproj bench`: our layers beside their peers, in one run."""
