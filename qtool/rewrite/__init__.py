"""From a float model, a plan and its parameters to the int8 model. Mechanical: nothing is decided here."""
