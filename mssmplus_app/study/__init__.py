"""What the analyses of a group run share: its people and features, its fits and its permutation tests."""
