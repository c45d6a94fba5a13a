"""How the cost of qtool grows with the data, the weights and the graph."""
