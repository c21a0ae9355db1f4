"""Tasks and their envs: the only package that imports Gymnasium and ALE."""
