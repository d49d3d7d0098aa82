"""Functions that torch composes of other operators on a GPU than on the CPU."""
