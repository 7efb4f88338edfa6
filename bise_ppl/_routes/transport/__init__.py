"""Fresh draws at a target, by Hamiltonian Monte Carlo that starts from old draws and learns from them."""
