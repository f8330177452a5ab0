"""Explains a storage's failure, and says by its type and code whether it may pass. Pure."""

import errno

from ..errors import StorageError

# The object stores' packages are optional, so their errors are known by name.
_DENIED_TYPES = {
    "NoCredentialsError",  # botocore
    "PartialCredentialsError",
    "ProfileNotFound",
    "DefaultCredentialsError",  # google.auth
    "CredentialUnavailableError",  # azure
}
_DENIED_STATUSES = (401, 403)
# s3fs turns these into a PermissionError, although the next request may have a fresh token.
_TRANSIENT_CODES = ("ExpiredToken", "TokenRefreshRequired", "RequestTimeTooSkewed")


def explain(error: Exception, url: str) -> StorageError:
    retryable = False
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        remedy = "The disk is full. Free some space, or lower keep_checkpoints."
    elif _s3_code(error) in _TRANSIENT_CODES:
        remedy, retryable = "The credentials have expired, or this machine's clock is wrong.", True
    elif _is_denied(error):
        remedy = "Access is denied. The flow process and every node need the right to read and write there."
    elif isinstance(error, FileNotFoundError | NotADirectoryError | FileExistsError | ImportError):
        remedy = "Check the location, that its bucket exists, and that its fsspec package is installed."
    else:
        remedy, retryable = "The storage is not answering properly.", True
    return StorageError(f"Cannot use {url}: {type(error).__name__}: {error}. {remedy}", retryable=retryable)


def _is_denied(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError)
        or getattr(error, "errno", None) == errno.EROFS
        or (type(error) is OSError and str(error).startswith("Forbidden"))  # It is all that gcsfs keeps of a 403.
        or any(kind.__name__ in _DENIED_TYPES for kind in type(error).__mro__)
        or any(getattr(error, name, None) in _DENIED_STATUSES for name in ("code", "status_code"))
    )


def _s3_code(error: Exception) -> object:
    response = getattr(error.__cause__ or error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None
