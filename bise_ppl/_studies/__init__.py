"""What a sensitivity study reads off runs and sweeps."""
