"""The SQL that differs between databases: literals, reading a column, and naming a value."""

from jaxcart.export.sql.dialects.base import Dialect
from jaxcart.export.sql.dialects.duckdb import DuckDB
from jaxcart.export.sql.dialects.postgres import PostgreSQL
from jaxcart.export.sql.dialects.sqlite import SQLite

DIALECTS: dict[str, type[Dialect]] = {
    "sqlite": SQLite,
    "duckdb": DuckDB,
    "postgres": PostgreSQL,
    "postgresql": PostgreSQL,
}
