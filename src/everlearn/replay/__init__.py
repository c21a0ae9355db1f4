"""The replay buffer, its batches, priorities and reward scaling."""
