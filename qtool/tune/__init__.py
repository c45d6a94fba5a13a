"""From a plan and statistics to parameters, and the search for the choices that give the best plan."""
