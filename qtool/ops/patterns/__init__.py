"""Small arrangements of operators that mean something together, each found by a function that changes nothing."""
