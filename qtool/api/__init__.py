"""The public functions, one for each command, and the steps that they share."""
