"""Importance reweighting of a stored table of simulations: the implementation of `weigh`.

The table is read in blocks, and each block is reduced in tiles. The batched kernel reduces a tile
against many observations at once, and bounds its own rounding error. Observations that exceed the
bound are refined by the centred kernel, which uses the noise model's centred likelihood.
"""
