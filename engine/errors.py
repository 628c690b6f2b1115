"""The two errors that are the user's to fix. Each message is one line that names the cause."""


class StartupError(Exception):
    """The model, the machine or the configuration rules out serving."""


class RequestError(ValueError):
    """One request is invalid; `param` names the field at fault."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param
