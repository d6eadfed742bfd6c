"""The hash table's layout, which is FBGEMM's and so can never change.

A table is ``[slots, 2]``: a key and its value. A search starts at the MurmurHash3 finaliser of
the unsigned key, modulo the capacity, and steps by one, wrapping, until it meets the key or an
empty slot. The dtype of the indices, not of the table, picks the finaliser.
"""

#: The key of an empty slot, and the value of a pruned or absent row.
EMPTY = -1

#: Each finaliser is shift-xor, multiply, shift-xor, multiply, shift-xor.
SHIFTS_32 = (16, 13, 16)
MULTIPLIERS_32 = (0x85EBCA6B, 0xC2B2AE35)
SHIFTS_64 = (33, 33, 33)
MULTIPLIERS_64 = (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53)
