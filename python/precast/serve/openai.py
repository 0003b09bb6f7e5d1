"""What the routes of OpenAI's protocol share: its errors, its requests' JSON, its list of models, and the API key."""

import hashlib
import hmac
import json
from typing import Any

from .protocol import Refusal

KEY_VARIABLE = "PRECAST_API_KEY"
_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "server_error", 503: "server_error"}


class BadField(Refusal):
    """A refusal that names a field of the request."""

    def __init__(self, field: str, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(status, message)
        self.field, self.code = field, code


def error_body(refusal: Refusal) -> bytes:
    """Any refusal, in the form from which OpenAI's clients make their exceptions."""
    field, code = (refusal.field, refusal.code) if isinstance(refusal, BadField) else (None, None)
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    return json.dumps({"error": {"message": str(refusal), "type": kind, "param": field, "code": code}}).encode()


def check_model(asked: Any, served: str) -> None:
    """The name may have its owner before it, as on the Hugging Face Hub."""
    if not isinstance(asked, str) or asked.rpartition("/")[2] != served:
        raise BadField("model", f"this server has only the model '{served}'", 404, "model_not_found")


def read_request(body: bytes, served: str) -> dict[str, Any]:
    """The request's object. It may leave out the model, since a server has one."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"cannot read the request: {error}") from None
    if not isinstance(request, dict):
        raise Refusal(400, "cannot read the request: it is not a JSON object")
    check_model(request.get("model") or served, served)
    return request


def describe_model(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": "precast"}


def digest_of_key(key: str) -> bytes:
    """Replicas hold only this, since whoever can read a Ray cluster's state can read what they start from."""
    return hashlib.sha256(key.strip().encode("utf-8", "surrogateescape")).digest()


def check_key(authorization: str, digest: bytes | None) -> None:
    """`authorization` is the request's header, or "". With no digest, every request passes."""
    scheme, _, key = authorization.partition(" ")
    if digest is not None and not (scheme.lower() == "bearer" and hmac.compare_digest(digest_of_key(key), digest)):
        raise Refusal(401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'")
