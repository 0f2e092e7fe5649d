"""Kernels of attention, which hold only a block of the scores at a time.

The method is FlashAttention's (Dao and others, 2022). A strip is as many queries as a register tile
has rows. Before a strip meets a block of keys, the block is cut back to the last key that the strip
can see, so whatever a mask hides in whole tiles costs no products.
"""
