"""The command line, training runs and benchmarks. Installed as `compressproj_experiments`."""
