"""A checkpoint in memory."""


class Published:
    """A checkpoint of the given weights, each with its `stored_bits`."""

    def __init__(self, **modules):
        self.modules, self.files, self.label = modules, [], ""

    def __contains__(self, name):
        return name.removesuffix(".weight") in self.modules

    def report_unread(self, *_):
        pass

    def stored_bits(self, module):
        return self.modules[module][0]

    def read_matrix(self, module, shape, expert=None):
        return self.modules[module][1]
