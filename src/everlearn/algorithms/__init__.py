"""RL algorithms: their losses, target networks and exploration."""
