"""The ways in which a node can be held and run. Each says where it applies, and how it is rounded and written."""
