"""The config schema, config loading, presets, and the registry of classes that a config names."""
