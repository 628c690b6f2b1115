class Counting:
    """A constraint that allows only the few tokens after the last one."""

    def __init__(self, *history, vocab_size, choices=2):
        self.history, self.vocab_size, self.choices = list(history), vocab_size, choices

    def allowed(self):
        return [(self.history[-1] + step) % self.vocab_size for step in range(1, self.choices + 1)]

    def fill_mask(self, bits):
        bits[:] = 0
        for token in self.allowed():
            bits.view("uint32")[token // 32] |= 1 << token % 32

    def accept(self, token):
        if allowed := token in self.allowed():
            self.history.append(token)
        return allowed

    def rollback(self, tokens):
        del self.history[len(self.history) - tokens :]

    def copy(self):
        return type(self)(*self.history, vocab_size=self.vocab_size, choices=self.choices)
