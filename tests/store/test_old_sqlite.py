"""Python uses the system's SQLite, which is 3.26 on RHEL 8 and 3.31 on Ubuntu 20.04, so our SQL keeps to 3.26."""

import re
import sqlite3

from tests.store.building import HOUR
from tests.support.app import Local, local_app
from tests.support.used_folder import FILLED_AT, fill, responses

LATER_SYNTAX = re.compile(
    r"\b(nulls (first|last)|returning|materialized|iif|unixepoch|filter(?= \()|(right|full) join|sqlite_schema)\b|->"
    r"|^update \w+ set [^(]* from ",
    re.IGNORECASE,
)


def test_a_hub_runs_no_sql_of_a_later_sqlite(tmp_path, monkeypatch):
    statements, connect = set(), sqlite3.connect

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.add)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    monkeypatch.setattr(Local, "now", FILLED_AT)
    with local_app(tmp_path, role="hub") as local:
        fill(local)
        local.state.history.maintain()
        responses(local)
        assert local.client.get(f"/api/v1/usage?by=day&since={FILLED_AT - HOUR}").json["rows"]
    without_texts = [re.sub(r"'[^']*'", "''", sql) for sql in statements]
    assert any("name_order" in sql and sql.startswith("update") for sql in without_texts)
    assert [sql for sql in without_texts if LATER_SYNTAX.search(sql)] == []
