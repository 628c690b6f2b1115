"""A window group that keeps no checkpoints. After a hit, the last window's tokens are computed again to fill it.

That is approximate: those tokens see nothing of the window before them. Full attention's KV is the cached one.
"""

from spillgate.engine.kv.window import WindowGroup


class ReplayedGroup(WindowGroup):
    def needs(self, count: int) -> range:
        return range(0)

    def pages_to_replay(self) -> int:
        return self.span
