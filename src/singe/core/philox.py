"""The constants of Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").

Element i of a draw is word i % 4 of the block whose key is the 64-bit seed and whose counter is
the 64-bit numbers (i // 4, draw), each with its low word first.
"""

ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
