"""Connections to the databases in which the SQL tests run."""

import os
import sqlite3
from contextlib import ExitStack, closing
from functools import cache

import duckdb
import pytest

from tests.export.postgres import find_binary_directory, start_server


@pytest.fixture(scope="session")
def connect_postgres():
    """Yield a function that returns the connection to a database with the given encoding."""
    if (binary_directory := find_binary_directory()) is None:
        if os.environ.get("JAXCART_REQUIRE_POSTGRES"):
            pytest.fail("JAXCART_REQUIRE_POSTGRES is set, and PostgreSQL is not installed")
        pytest.skip("PostgreSQL is not installed")
    import psycopg

    with start_server(binary_directory) as parameters, ExitStack() as stack:

        @cache
        def connect_database(encoding):
            name = "postgres" if encoding == "UTF8" else encoding.lower()
            if encoding != "UTF8":
                connect_database("UTF8").execute(
                    f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0"
                )
            options = {"dbname": name, "autocommit": True, "client_encoding": "UTF8"}
            return stack.enter_context(psycopg.connect(**parameters, **options))

        yield connect_database


@pytest.fixture(params=["sqlite", "duckdb", "postgres"])
def dialect(request):
    return request.param


@pytest.fixture
def connection(dialect, request):
    """Yield a connection to `dialect`'s database. Its time zone, if it has one, is not UTC."""
    if dialect == "postgres":
        yield request.getfixturevalue("connect_postgres")("UTF8")
    elif dialect == "duckdb":
        with duckdb.connect(config={"threads": 1}) as database:
            yield database.execute("SET TimeZone = 'Asia/Seoul'")
    else:
        with closing(sqlite3.connect(":memory:")) as database:
            yield database
