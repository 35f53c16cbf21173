"""What each kind of layer sees, written apart from the package's own rules."""


def first_seen(spec, position):
    """The earliest position that the query at `position` sees."""
    if window := getattr(spec, "window", None):
        return max(0, position - window + 1)
    if chunk := getattr(spec, "chunk", None):
        return position - position % chunk
    return 0
