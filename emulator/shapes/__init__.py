"""A scenario's steps on shapes alone: each rank is a generator, and nothing imports torch.

It says to the engine what `steps` would have said through torch. A property test holds it to that.
"""
