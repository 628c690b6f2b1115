"""Prompts that mean something. Speculation's gain depends on the text, so random words would say nothing about it."""

from functools import cache

_CHARACTERS_A_TOKEN = 4.2  # of Python's language reference, in the common vocabularies

_NOTE = (
    "The libary will be closed on Monday while the heating is repaired. Books that are due on that day can be "
    "returned on Tuesday without a fine. The reading room on the second floor stays open, but visitors must use the "
    "side entrence on Mill Street. Story hour moves to Wednesday at ten, and the chess club meets in the town hall "
    "insted. We are sorry for the trouble, and we thank you for your patience."
)
_CODE = '''def summarize(orders):
    """Return the number of paid orders and their total for each customer."""
    res = {}
    for order in orders:
        if order["status"] != "paid":
            continue
        count, total = res.get(order["customer"], (0, 0.0))
        res[order["customer"]] = (count + 1, total + order["price"] * order["quantity"])
    return dict(sorted(res.items(), key=lambda item: item[1][1], reverse=True))'''
_LEASE = (
    "1. Rent is due on the first day of each month, and is paid by bank transfer to the account named by the "
    "landlord.\n2. The tenant may keep one cat or one small dog, provided that it does not disturb the neighbours and "
    "that any damage which it causes is repaired at the tenant's expense before the end of the lease.\n3. Either party "
    "may end the lease by giving three months' notice in writing."
)

EDITS = (
    f"Fix the spelling in this note. Reply with the whole corrected note and nothing else.\n\n{_NOTE}",
    f"Rename the variable res to totals. Reply with the whole function and nothing else.\n\n```python\n{_CODE}\n```",
    f"Quote, word for word, the clause of this lease that is about pets.\n\n{_LEASE}",
)
QUESTIONS = (
    "Why is the sky blue?",
    "What should I see on a two-day visit to Rome?",
    "Explain the difference between a process and a thread.",
    "How do I make a simple tomato soup?",
)
STORIES = (
    "Write a strange story about a lighthouse.",
    "Invent a myth about where salt comes from.",
    "Write a free-verse poem about a night train.",
    "Describe a dream in which the weather speaks.",
)


@cache
def background(tokens: int) -> tuple[str, ...]:
    """An earlier exchange of about that length. All requests share it, so a prefix cache computes it once."""
    if not tokens:
        return ()
    from pydoc_data.topics import topics

    text, length = " ".join(" ".join(topics.values()).split()), round(tokens * _CHARACTERS_A_TOKEN)
    return (text * (1 + length // len(text)))[:length], "Noted."
