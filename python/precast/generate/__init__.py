"""Text from language models. The scheduling and sampling are in C; this package adds text."""

from .generator import Generator
from .request import Reply, Request, TokenScore

__all__ = ["Generator", "Reply", "Request", "TokenScore"]
