"""One model on several ranks. An engine in a single process imports none of this.

`launch`, `world` and `lifeline` start and join the ranks, and end them together. `crew` shares long
work among them. The rest serves a model: `start` makes a rank, `layout` and `share` cut the model,
`stage` runs a rank's part of a step, and rank 0's `engine` and `leader` order each `follower`.
"""
