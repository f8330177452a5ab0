"""A rank's fork server imports this, and with it torch. It ends with its rank, and not by a SIGTERM."""

from .loader_workers import outlast_sigterm

outlast_sigterm()
