"""Passing the log records of envs in a worker to the handlers that the user's program has set."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, final

_SCALAR_TYPES = (bool, int, float, str, type(None))


class _LoggedResponse(NamedTuple):
    response: Any
    records: list[dict[str, Any]]


@final
class RecordCollector(logging.Handler):
    """Buffers a worker's log records until its next response."""

    def __init__(self) -> None:
        super().__init__()
        self._records: list[dict[str, Any]] = []

    def replace_handlers(self, levels: Mapping[str, int]) -> None:
        """Become this process's only handler, and set the loggers' `levels`."""
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        for logger in _list_loggers():
            logger.handlers, logger.propagate = [], True
        logging.root.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # It sets `message` and `exc_text`.
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            # The parent may be unable to unpickle a value of `extra`.
            self._records.append(
                {k: v if type(v) in _SCALAR_TYPES else str(v) for k, v in fields.items()}
            )
        except Exception:
            self.handleError(record)

    def attach_records(self, response: Any) -> Any:
        """Return `response` with the buffered records, for `emit_log_records`."""
        records, self._records = self._records, []
        return _LoggedResponse(response, records) if records else response


def get_log_levels() -> dict[str, int]:
    """Return the level of each logger that has one."""
    return {own.name: own.level for own in _list_loggers() if own.level or own is logging.root}


def emit_log_records(message: Any) -> Any:
    """Log the records of a worker's message in this process, and return its response."""
    if not isinstance(message, _LoggedResponse):
        return message
    for record in map(logging.makeLogRecord, message.records):
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
    return message.response


def _list_loggers() -> list[logging.Logger]:
    entries = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(entry for entry in entries if isinstance(entry, logging.Logger))]
