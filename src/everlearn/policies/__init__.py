"""From observations to actions: preprocessing, memory and the actor."""
