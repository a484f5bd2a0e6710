"""What jobs share: the policy, batch sources, weight sync, resuming and export."""
