"""What a run is asked to do: a TOML file and flags, checked and expanded into arms."""
