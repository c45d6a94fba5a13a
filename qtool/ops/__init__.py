"""What each operator does, so that other code asks for a role and never for a name."""
