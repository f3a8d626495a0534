"""For records that a test makes up bit by bit."""


def alter(record, **fields):
    """In place, which only a test may do."""
    vars(record).update(fields)
