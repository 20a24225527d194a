"""A count of the changes to which parameters and layers any layer holds."""


class Revision:
    """What was derived from a layer's parameters holds for as long as `count` stays the same."""

    count = 0

    def advance(self) -> None:
        self.count += 1


revision = Revision()
