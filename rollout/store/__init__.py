"""What a run keeps: its folder, lease, flags, saved models and trajectories."""
