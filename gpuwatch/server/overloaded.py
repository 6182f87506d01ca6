"""The refusal of a request for which the server has no room."""

from werkzeug.exceptions import TooManyRequests


class Overloaded(TooManyRequests):
    def __init__(self) -> None:
        super().__init__("The server is overloaded. Try again shortly.", retry_after=5)
