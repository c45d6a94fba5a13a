"""Presets and users' configs: what they may say, reading them, and writing a run's decisions as one."""
