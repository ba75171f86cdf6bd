"""What a session can count on, with psycopg and with bare messages."""

import enum
import os
import socket
import struct
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import psycopg
from psycopg.types.composite import CompositeInfo, register_composite
from psycopg.types.enum import EnumInfo, register_enum

from cluster import (
    DATABASES,
    ROLE,
    SYNC,
    Case,
    Connection,
    Raw,
    apart,
    bind,
    bucket,
    bucketry,
    directly,
    execute,
    move,
    name_of,
    owner,
    parse,
    query,
    value,
    wait_until,
)

DATABASE = "SELECT current_database()"
FIRST_ORDERS = "SELECT count(*) FROM orders WHERE shop_id = %s AND client = 'first'"
Mood = enum.Enum("Mood", "sad fine glad")


def sessions(condition: str) -> int:
    sql = f"SELECT count(*) FROM pg_stat_activity WHERE usename = '{ROLE}' AND {condition}"
    return int(directly(1, sql))


def use(connection: Connection, shop: int) -> None:
    connection.execute(f"SET bucketry.key = {shop}".encode())


def everywhere(sql: str) -> Any:
    """The value that both databases give."""
    first, second = directly(1, sql), directly(2, sql)
    assert first == second, (first, second)
    return first


class OneDatabase(Case):
    def test_the_shared_scope_works_before_it_is_needed(self) -> None:
        session = self.connect(options="-c bucketry.scope=shared")
        self.assertEqual(
            session.execute("UPDATE countries SET name = name WHERE id = 1").rowcount, 1
        )

    def test_an_application_needs_no_key_and_may_change_the_schema(self) -> None:
        session = self.connect()
        self.assertEqual(session.execute("UPDATE orders SET total = 1").rowcount, 24)
        session.execute("INSERT INTO countries (name) VALUES ('Mali')")
        with session.transaction():
            session.execute("CREATE TYPE colour AS ENUM ('red'); CREATE TABLE paints (c colour)")
            described = session.execute("SELECT * FROM paints").description
        assert described
        self.assertEqual(described[0].type_code, value(session, "SELECT 'colour'::regtype::oid"))
        for connection in (session, self.connect(3)):
            connection.execute("CREATE INDEX CONCURRENTLY by_colour ON paints (c)")
            connection.execute("VACUUM paints")
            connection.execute("DROP INDEX CONCURRENTLY by_colour")
        session.execute("DO 'BEGIN INSERT INTO paints VALUES (NULL); COMMIT; END'")
        self.assertEqual(value(session, "SELECT count(*) FROM paints"), 1)
        session.execute("DROP TABLE paints; DROP TYPE colour")
        with self.refused("25001"), session.transaction():
            session.execute("VACUUM orders")
        wait_until(lambda: sessions("pid IN (SELECT pid FROM pg_locks)") == 0)


class Joining(Case):
    def test_an_open_session_sees_every_row_or_is_told_to_name_the_tenant(self) -> None:
        idle, busy = self.connect(), self.connect(autocommit=False)
        count = "SELECT count(*) FROM orders"
        self.assertEqual((value(idle, count, prepare=True), value(busy, count)), (24, 24))
        bucketry("replicaset", "add", os.environ["SECOND"])
        with ThreadPoolExecutor() as pool:
            moved = pool.submit(move, 1)
            wait_until(lambda: "postgres_long_transaction" in bucketry("status", "--json"))
            self.assertEqual((owner(1), value(busy, count)), (1, 24))
            busy.commit()
            moved.result()
        for session in (idle, busy):
            with self.refused("BK001", "bucketry.key"):
                value(session, count, prepare=True)
        use(idle, 1)
        self.assertEqual((value(idle, DATABASE), value(idle, FIRST_ORDERS, 1)), (name_of(2), 1))


class Keys(Case):
    def test_every_way_to_name_a_tenant_reaches_its_database(self) -> None:
        for database, shop in enumerate(apart(), 1):
            self.assertEqual(value(self.connect(shop), DATABASE), name_of(database))
            for sql, parameters in [
                (f"SET bucketry.key TO '{shop}'", None),
                (f"SET LOCAL bucketry.key = {shop}", None),
                ("SELECT set_config('bucketry.key', %s, true)", [str(shop)]),
                ("SELECT set_config('bucketry.key', %b::text, %b)", [shop, False]),
                ("SELECT set_config(%s, %s, true)", ["bucketry.key", str(shop)]),
                (
                    f"SELECT set_config('a.b', '', true), set_config('bucketry.key', '{shop}', true)",
                    None,
                ),
            ]:
                with self.subTest(sql), self.connect(autocommit=False) as session:
                    session.execute(sql.encode(), parameters, prepare=True)
                    self.assertEqual(value(session, DATABASE), name_of(database))
                    self.assertEqual(value(session, "SHOW bucketry.key"), str(shop))
                    current = "SELECT current_setting('bucketry.key')"
                    self.assertEqual(value(session, current), str(shop))

    def test_the_key_lasts_as_any_setting_does(self) -> None:
        session, long = self.connect(1), "a" * 300
        for sql, key in [
            ("SET bucketry.key = 2", "2"),
            (f"BEGIN; SAVEPOINT {long}; SET bucketry.key = 3; ROLLBACK TO {long}; COMMIT", "2"),
            ("BEGIN; SET bucketry.key = 3; ROLLBACK", "2"),
            ("BEGIN; SET LOCAL bucketry.key = 3; SELECT 1; COMMIT", "2"),
            ("BEGIN; SAVEPOINT a; SET bucketry.key = 3; ROLLBACK TO a; COMMIT", "2"),
            ("SET bucketry.key = '03'", "03"),
            ("RESET bucketry.key", "1"),
            ("SET bucketry.key = 4; SELECT 1; RESET ALL", "1"),
            ("SET bucketry.key = ''", ""),
            ("DISCARD ALL", "1"),
        ]:
            session.execute(sql.encode())
            self.assertEqual(value(session, "SHOW bucketry.key", prepare=False), key, sql)
            current = "SELECT current_setting('bucketry.key')"
            self.assertEqual(value(session, current, prepare=False), key, sql)

    def test_a_key_that_comes_late_keeps_what_the_transaction_has_set(self) -> None:
        session, (_, shop) = self.connect(), apart()
        for sql in [
            "BEGIN ISOLATION LEVEL REPEATABLE READ",
            "SET LOCAL work_mem = '5MB'",
            "SET TRANSACTION READ ONLY",
            "SAVEPOINT early",
            f"SET LOCAL bucketry.key = {shop}",
            "RELEASE early",
        ]:
            session.execute(sql.encode())
        self.assertEqual(value(session, DATABASE), name_of(2))
        names = ["transaction_isolation", "work_mem", "transaction_read_only"]
        shown = [value(session, f"SHOW {name}") for name in names]
        self.assertEqual(shown, ["repeatable read", "5MB", "on"])

    def test_rolling_back_to_a_savepoint_keeps_the_guard(self) -> None:
        session = self.connect(1, autocommit=False)
        session.execute("SAVEPOINT a")
        with self.refused("22012"):
            session.execute("SELECT 1 / 0")
        with self.refused("25P02"):
            session.execute("SHOW bucketry.key")
        session.execute("ROLLBACK TO a")
        update = "UPDATE orders SET total = 0 WHERE shop_id = 1 AND client = 'first'"
        self.assertEqual(session.execute(update).rowcount, 1)

    def test_a_transaction_has_one_tenant(self) -> None:
        session = self.connect(1, autocommit=False)
        session.execute("INSERT INTO orders (shop_id, client) VALUES (1, 'changed')")
        use(session, 1)
        with self.refused("25001", "cannot change"):
            use(session, 2)
        self.assertEqual(session.execute("COMMIT").statusmessage, "ROLLBACK")
        self.assertEqual(value(session, "SELECT count(*) FROM orders WHERE client = 'changed'"), 0)
        with self.refused("25001", "cannot change"):
            session.execute("SET bucketry.key = ''; SELECT 1")

    def test_a_function_cannot_change_the_tenant_unseen(self) -> None:
        with self.refused("0A000", "calls a function that sets bucketry.key"):
            self.connect(1).execute("SELECT enter_shop(%s)", ["2"])

    def test_a_key_that_names_nobody_is_refused_at_once(self) -> None:
        with self.refused("22023", "names no tenant"):
            self.connect().execute("SET bucketry.key = 'x''; DROP TABLE orders'")
        with self.refused("42704", "bucketry.key"):
            self.connect().execute("SET bucketry.tenant = 1")
        with self.refused(None, "names no tenant"):
            self.connect("x")

    def test_a_new_tenant_gets_an_id_that_leads_to_it(self) -> None:
        session = self.connect()
        for _ in range(4):
            with session.transaction():
                session.execute("SET LOCAL bucketry.scope = 'new_tenant'")
                shop = value(session, "INSERT INTO shops (name) VALUES ('new') RETURNING id")
                session.execute("INSERT INTO orders (shop_id, client) VALUES (%s, 'first')", [shop])
            self.assertEqual(value(self.connect(shop), FIRST_ORDERS, shop), 1)


class NoKey(Case):
    def test_catalogs_and_shared_tables_can_be_read_at_any_size(self) -> None:
        session = self.connect()
        self.assertEqual(value(session, "SELECT name FROM countries WHERE id = 1"), "Peru")
        self.assertEqual(value(session, "SELECT 'orders'::regclass::text"), "orders")
        rows = session.execute("SELECT n FROM countries, generate_series(1, 50000) n WHERE id = 1")
        self.assertEqual([n for (n,) in rows], list(range(1, 50001)))

    def test_a_view_can_be_described_but_not_read(self) -> None:
        session = self.connect(autocommit=False)
        self.assertIn("FROM orders", value(session, "SELECT pg_get_viewdef(%s)", "totals"))
        self.assertEqual(value(session, "SELECT name FROM countries WHERE id = 1"), "Peru")
        with self.refused("BK001", "bucketry.key"):
            session.execute("TABLE totals")

    def test_no_row_of_a_sharded_table_is_sent(self) -> None:
        for sql in [
            "SELECT * FROM orders",
            "SELECT * FROM totals",
            "SELECT count_orders()",
            "SELECT name_of(9999)",
            "TABLE turnover",
            "SELECT pg_get_viewdef('totals'), count(*) FROM orders",
            "COPY orders TO STDOUT",
            "SELECT generate_series(1, 1e9::int) FROM orders",
            "BEGIN; DECLARE c CURSOR FOR SELECT * FROM orders; FETCH 1 FROM c",
            "UPDATE orders SET total = 0",
            "BEGIN READ WRITE; INSERT INTO countries (name) VALUES ('Oz') RETURNING id",
        ]:
            with self.subTest(sql), closing(Raw(self.connect())) as raw:
                raw.send(query(sql))
                replies = dict(raw.replies())
                self.assertIn(b"set bucketry.key", replies["E"])
                self.assertEqual(replies.keys() & {"D", "d"}, set())

    def test_the_schema_is_changed_only_by_a_migration(self) -> None:
        for session in (self.connect(), self.connect(1)):
            for sql in [
                "CREATE TABLE more (id int)",
                "SELECT 1 INTO more",
                "DO $$ BEGIN EXECUTE 'CREATE TABLE more ()'; END $$",
                "VACUUM orders",
            ]:
                with self.refused("0A000", "bucketry migrate"):
                    session.execute(sql.encode())


class Shared(Case):
    NAMES = "SELECT array_agg(name ORDER BY id) FROM countries WHERE name ^@ 'New'"

    def setUp(self) -> None:
        self.session = self.connect(1)
        self.session.execute("SET bucketry.scope = 'shared'")
        self.addCleanup(bucketry, "sql", "--shared", "DELETE FROM countries WHERE name ^@ 'New'")

    def test_a_write_reaches_every_database_when_it_commits(self) -> None:
        self.session.execute("INSERT INTO countries (name) VALUES ('New 1')")
        with self.session.transaction():
            self.session.execute("INSERT INTO countries (name) VALUES (%s)", ["New é"])
            with self.refused("23505"), self.session.transaction():
                self.session.execute("INSERT INTO countries (name) VALUES ('New 3'), ('Peru')")
            with self.session.cursor().copy("COPY countries (name) FROM STDIN") as copy:
                copy.write_row(["New 4"])
            self.assertEqual(value(self.session, self.NAMES), ["New 1", "New é", "New 4"])
            self.assertEqual(everywhere(self.NAMES), ["New 1"])
        self.session.execute("BEGIN; DELETE FROM countries WHERE name ^@ 'New'; ROLLBACK")
        self.assertEqual(everywhere(self.NAMES), ["New 1", "New é", "New 4"])
        self.session.execute("RESET bucketry.scope")
        with self.refused("BK003", "bucketry.scope"):
            self.session.execute("INSERT INTO countries (name) VALUES ('New 5')")

    def test_a_key_in_use_on_another_database_stays_on_all(self) -> None:
        country = value(self.session, "INSERT INTO countries (name) VALUES ('New') RETURNING id")
        shop = apart()[1]
        tenant, settle = self.connect(shop), "UPDATE shops SET country_id = %s WHERE id = %s"
        tenant.execute(settle, [country, shop])
        with closing(Raw(self.connect(options="-c bucketry.scope=shared"))) as raw:
            raw.send(query("DELETE FROM countries WHERE name = 'New'"))
            replies = raw.replies()
        self.assertEqual([tag for tag, _ in replies], ["E", "Z"])
        self.assertIn(b"23503", replies[0][1])
        self.assertEqual(everywhere(self.NAMES), ["New"])
        tenant.execute(settle, [1, shop])
        self.session.execute("DELETE FROM countries WHERE name = 'New'")
        self.assertIsNone(everywhere(self.NAMES))

    def test_it_opens_no_sharded_table_and_gives_no_right(self) -> None:
        for sql in [
            "SELECT * FROM orders",
            "SELECT * FROM orders FOR UPDATE",
            "SELECT generate_series(1, 1e9::int) FROM orders",
            "DELETE FROM orders RETURNING id",
            "INSERT INTO countries (name) SELECT 'New ' || id FROM shops RETURNING id",
        ]:
            with self.subTest(sql), closing(Raw(self.connect())) as raw:
                raw.send(query(f"SET LOCAL bucketry.scope = 'shared'; {sql}"))
                replies = dict(raw.replies())
                self.assertIn(b"BK003", replies["E"])
                self.assertNotIn("D", replies)
        with self.refused("42501"):
            self.session.execute("INSERT INTO rates VALUES (1)")
        self.assertIsNone(everywhere(self.NAMES))

    def test_a_client_that_leaves_holds_nobody_back(self) -> None:
        self.session.execute("BEGIN; INSERT INTO countries (name) VALUES ('New 1')")
        self.session.close()
        other = self.connect(options="-c bucketry.scope=shared")
        other.execute("INSERT INTO countries (name) VALUES ('New 2')")
        self.assertEqual(everywhere(self.NAMES), ["New 2"])


class Statements(Case):
    def test_a_simple_query_is_one_transaction(self) -> None:
        session, insert = self.connect(), "INSERT INTO orders (shop_id, client) VALUES (1, 'lost')"
        with self.assertRaises(psycopg.errors.UndefinedColumn) as raised:
            session.execute(sql := f"SET bucketry.key = 1; {insert} /* é */; SELECT oops".encode())
        position = int(raised.exception.diag.statement_position or 0)
        self.assertEqual(sql.decode()[position - 1 :], "oops")
        self.assertEqual(value(session, "SHOW bucketry.key"), "")
        use(session, 1)
        with self.refused("22012"):
            session.execute(f"BEGIN; {insert}; SELECT 1 / 0; COMMIT".encode())
        self.assertEqual(session.info.transaction_status.name, "INERROR")
        session.execute("ROLLBACK")
        self.assertEqual(value(session, "SELECT count(*) FROM orders WHERE client = 'lost'"), 0)

    def test_a_commit_that_fails_is_not_reported_as_a_success(self) -> None:
        with closing(Raw(self.connect(9999))) as raw:
            raw.send(query("INSERT INTO orders (shop_id) VALUES (9999)"))
            self.assertEqual(raw.tags(), "EZ")

    def test_a_pipeline_stops_at_its_first_error(self) -> None:
        with closing(Raw(self.connect(1))) as raw:
            rows = "SELECT generate_series(1, 3)"
            raw.send(parse("a", rows), parse("b", "oops"), parse("c", rows), bind("a"), SYNC)
            self.assertEqual(raw.tags(), "1EZ")
            raw.send(parse("b", ""), parse("c", rows), bind("a"), execute(2), execute(2), SYNC)
            self.assertEqual(raw.tags(), "112DDsDCZ")
            raw.send(bind("b"), execute(), parse("a", rows), SYNC, query(";"))
            self.assertEqual((raw.tags(), raw.tags()), ("2IEZ", "IZ"))

    def test_prepared_statements_follow_their_session_and_no_other(self) -> None:
        session, other, shops = self.connect(), self.connect(1), apart()
        session.execute("PREPARE mine (bigint) AS SELECT shop_id FROM orders WHERE shop_id = $1")
        with self.refused("26000"):
            other.execute("EXECUTE mine(1)")
        other.execute("PREPARE mine AS SELECT 'other'")
        for shop in (*shops, *shops):
            use(session, shop)
            self.assertEqual(value(session, f"EXECUTE mine({shop})"), shop)
            self.assertEqual(value(session, FIRST_ORDERS, shop, prepare=True), 1)
            self.assertEqual(value(other, "EXECUTE mine"), "other")
        session.execute("DEALLOCATE mine")
        with self.refused("26000"):
            session.execute("EXECUTE mine(1)")

    def test_a_prepared_statement_never_gives_other_columns_than_it_described(self) -> None:
        session, (first, second) = self.connect(), apart()
        for database, kind in [(1, "int"), (2, "text")]:
            view = f"CREATE VIEW odd AS SELECT 1::{kind}; GRANT SELECT ON odd TO PUBLIC"
            directly(database, view)
            self.addCleanup(directly, database, "DROP VIEW odd")
        use(session, first)
        value(session, "TABLE odd", prepare=True)
        use(session, second)
        with self.refused("0A000", "must not change result type"):
            value(session, "TABLE odd", prepare=True)

    def test_copy_goes_both_ways_also_right_after_a_move(self) -> None:
        session = self.connect(5)
        move(5)
        with session.cursor().copy("COPY orders (shop_id, client) FROM STDIN") as copy:
            for number in range(500):
                copy.write_row((5, f"copied {number:1000}"))
        with self.refused("22P02"), session.cursor().copy("COPY orders (id) FROM STDIN") as copy:
            copy.write("oops\n" * 100000)
        copied = "DELETE FROM orders WHERE shop_id = 5 AND client ^@ 'copied' RETURNING client"
        with session.cursor().copy(f"COPY ({copied}) TO STDOUT".encode()) as copy:
            self.assertEqual(sorted(int(text[6:]) for (text,) in copy.rows()), list(range(500)))

    def test_large_values_and_notices_pass(self) -> None:
        session, notices, text = self.connect(1), [], "é;'" * 1000000
        self.assertEqual(value(session, "SELECT %s", text), text)
        session.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        session.execute("DO $$ BEGIN RAISE NOTICE 'hello'; END $$")
        self.assertEqual(notices, ["hello"])

    def test_a_held_cursor_outlives_its_transaction_and_a_move(self) -> None:
        session = self.connect(6)
        with session.cursor("held", withhold=True) as cursor:
            cursor.execute("SELECT n FROM shops, generate_series(1, 3) n WHERE id = 6")
            self.assertEqual(cursor.fetchone(), (1,))
            move(6)
            self.assertEqual(value(session, FIRST_ORDERS, 6), 1)
            self.assertEqual(cursor.fetchall(), [(2,), (3,)])


class Moves(Case):
    def test_a_move_before_the_first_query_is_no_error_at_any_level(self) -> None:
        for level in ("READ COMMITTED", "SERIALIZABLE"):
            session = self.connect(7)
            session.execute(f"BEGIN ISOLATION LEVEL {level}".encode())
            session.execute("SELECT set_config('app.kept', 'yes', true)")
            move(7)
            update = "UPDATE orders SET total = 0 WHERE shop_id = 7 AND client = 'first'"
            self.assertEqual(session.execute(update).rowcount, 1)
            self.assertEqual(value(session, "SHOW app.kept"), "yes")
            self.assertEqual(value(session, "SHOW transaction_isolation"), level.lower())
            session.execute("COMMIT")

    def test_the_wait_for_a_move_outlasts_the_clients_timeouts_but_not_a_cancel(self) -> None:
        session = self.connect(7, options="-c statement_timeout=1s")
        # This is the lock that a move takes to hand a bucket over.
        mover = self.connect(to=DATABASES[owner(7) - 1], autocommit=False)
        mover.execute(f"SELECT pg_advisory_xact_lock(1651862388, {bucket(7)})".encode())
        waiting = f"usename = '{ROLE}' AND wait_event = 'advisory'"
        since = f"SELECT max(xact_start) FROM pg_stat_activity WHERE {waiting}"
        with ThreadPoolExecutor() as pool:
            cancelled = pool.submit(value, session, FIRST_ORDERS, 7)
            wait_until(lambda: directly(1, since))
            session.cancel()
            with self.refused("57014"):
                cancelled.result()
            patient = pool.submit(value, session, FIRST_ORDERS, 7)
            first = wait_until(lambda: directly(1, since))
            wait_until(lambda: patient.done() or directly(1, since) not in (None, first))
            mover.commit()
            self.assertEqual(patient.result(), 1)

    def test_types_that_a_driver_has_looked_up_outlive_a_move(self) -> None:
        oid = "SELECT 'mood'::regtype::oid"
        self.assertNotEqual(directly(1, oid), directly(2, oid))
        session, moods = self.connect(8), [Mood.sad, Mood.glad]
        mood, entry = EnumInfo.fetch(session, "mood"), CompositeInfo.fetch(session, "entry")
        assert mood and entry
        register_enum(mood, session, Mood)
        register_composite(entry, session)
        sql = """SELECT moods, ARRAY[(moods[1], moods)::entry], ROW(moods) FROM orders
            WHERE shop_id = 8 AND moods = %b"""
        for _ in range(2):
            row = session.execute(sql, [moods], binary=True, prepare=True).fetchone()
            self.assertEqual(row, (moods, [(Mood.sad, moods)], (moods,)))
            self.assertEqual(value(session, "SELECT %t::mood[]", moods), moods)
            for binary in (False, True):
                self.assertEqual(value(session, oid + "::int", binary=binary), mood.oid)
            name = "SELECT typname FROM pg_type WHERE oid = %b::oid"
            self.assertEqual(value(session, name, mood.oid), "mood")
            move(8)

    def test_a_type_that_is_made_past_the_gateway_has_one_oid_at_once(self) -> None:
        sessions, oids = [self.connect(shop) for shop in apart()], set()
        for database, session in enumerate(sessions, 1):
            session.execute("SELECT 1")
            directly(database, "CREATE TYPE late AS ENUM ('a')")
            self.addCleanup(directly, database, "DROP TYPE late")
            oids |= {it.type_code for it in session.execute("SELECT 'a'::late").description or []}
        self.assertEqual(oids, {value(sessions[0], "SELECT 'late'::regtype::oid")})


class Settings(Case):
    def test_settings_follow_their_session_and_no_other(self) -> None:
        session, other = self.connect(application_name="mine"), self.connect()
        session.execute("SET TIME ZONE 'Asia/Tokyo'; SET app.a = 'é''\\'; SET ROLE gateway_clients")
        session.execute("SELECT set_config(%s, 'b', false), sign_in('me')", ["app.b"])
        session.execute("BEGIN; SET app.a = 'undone'; SET work_mem = '9MB'; ROLLBACK")
        names = ["TimeZone", "app.a", "app.b", "app.who", "role", "application_name", "work_mem"]
        sql = "SELECT array_agg(coalesce(current_setting(n, true), '')) FROM unnest(%s::text[]) n"
        defaults = value(other, sql, names)
        own = ["Asia/Tokyo", "é'\\", "b", "me", "gateway_clients", "mine", defaults[-1]]
        self.assertEqual(defaults[1:-1], ["", "", "", "none", ""])
        for shop in apart():
            for connection, expected in [(session, own), (other, defaults)] * 2:
                use(connection, shop)
                self.assertEqual(value(connection, sql, names), expected)
                self.assertEqual(connection.info.parameter_status("TimeZone"), expected[0])
        session.execute("DISCARD ALL")
        self.assertEqual(session.info.parameter_status("TimeZone"), defaults[0])
        self.assertEqual(value(session, sql, names), [*defaults[:5], "mine", defaults[-1]])

    def test_a_reset_returns_to_the_settings_of_the_login(self) -> None:
        session = self.connect(1, options="-c work_mem=7MB", application_name="mine")
        session.execute("SET work_mem = '8MB'; SET application_name = 'other'")
        session.execute("RESET ALL")
        shown = [value(session, f"SHOW {name}") for name in ("work_mem", "application_name")]
        self.assertEqual(shown, ["7MB", "mine"])
        self.assertNotEqual(value(self.connect(1), "SHOW work_mem"), "7MB")

    def test_a_client_may_use_another_encoding(self) -> None:
        session = self.connect(client_encoding="LATIN1")
        session.execute("SET app.a = 'é'")
        for shop in apart():
            use(session, shop)
            self.assertEqual(value(session, "SELECT current_setting('app.a') || 'ü'"), "éü")

    def test_what_cannot_follow_a_session_fails_and_leaves_nothing(self) -> None:
        session = self.connect(1)
        for sql in ["LISTEN a", "CREATE TEMP TABLE t (a int)", "SELECT pg_advisory_lock(7)"]:
            with self.refused("0A000", "cannot follow"):
                session.execute(sql.encode())
        session.execute(
            "CREATE TEMP TABLE t (a int) ON COMMIT DROP; SELECT pg_advisory_xact_lock(7)"
        )
        for sql in [
            "SELECT take_lock()",
            "DO 'BEGIN LISTEN a; END'",
            "DO 'BEGIN CREATE TEMP TABLE t (); END'",
        ]:
            with self.subTest(sql), closing(Raw(self.connect(1))) as raw:
                raw.send(query(sql))
                self.assertIn(b"cannot follow", dict(raw.replies())["E"])
        wait_until(lambda: sessions("pid IN (SELECT pid FROM pg_locks)") == 0)


class Logins(Case):
    def test_a_role_has_its_own_rights_and_no_more(self) -> None:
        session = self.connect(1)
        session.execute("RESET SESSION AUTHORIZATION; RESET ROLE")
        self.assertEqual(value(session, "SELECT session_user"), ROLE)
        for sql in ("TABLE secrets", "SET ROLE postgres"):
            with self.refused("42501"):
                session.execute(sql.encode())

    def test_only_the_present_password_logs_in(self) -> None:
        earlier = self.connect(1)
        earlier.execute("SELECT 1")
        with self.refused(None, "password authentication failed"):
            self.connect(password="wrong")
        with self.refused(None, "no password supplied"):
            self.connect(password="")
        directly(1, f"ALTER ROLE {ROLE} PASSWORD 'changed'")
        self.addCleanup(directly, 1, f"ALTER ROLE {ROLE} PASSWORD 'secret'")
        with self.refused(None, "password authentication failed"):
            self.connect()
        self.assertEqual(value(self.connect(1, password="changed"), FIRST_ORDERS, 1), 1)

    def test_a_role_that_the_database_trusts_needs_no_password_on_loopback(self) -> None:
        session = self.connect(user="postgres", password="")
        self.assertEqual(value(session, "SELECT current_user"), "postgres")


class Failures(Case):
    def test_a_cancel_stops_its_own_statement_and_no_other(self) -> None:
        session, other = self.connect(1), self.connect(1)
        with ThreadPoolExecutor() as pool:
            sleeping = pool.submit(session.execute, "SELECT pg_sleep(100)")
            wait_until(lambda: sessions("wait_event = 'PgSleep'"))
            other.cancel()
            self.assertEqual(value(other, "SELECT 1"), 1)
            self.assertFalse(sleeping.done())
            session.cancel()
            with self.refused("57014"):
                sleeping.result()
        self.assertEqual(value(session, "SELECT 1"), 1)

    def test_a_client_that_leaves_takes_its_statement_along(self) -> None:
        with closing(Raw(self.connect(1))) as raw:
            raw.send(query("SELECT pg_sleep(100)"))
            wait_until(lambda: sessions("wait_event = 'PgSleep'"))
            raw.socket.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: not sessions("wait_event = 'PgSleep'"))

    def test_a_lost_connection_ends_only_the_transaction_that_was_on_it(self) -> None:
        idle, busy = self.connect(1), self.connect(1, autocommit=False)
        busy.execute("SELECT 1")
        idle.execute("SET app.kept = 'yes'")
        end = "SELECT count(pg_terminate_backend(pid, 60000)) FROM pg_stat_activity"
        directly(1, f"{end} WHERE usename = '{ROLE}'")
        self.assertEqual(value(idle, "SHOW app.kept"), "yes")
        with self.assertRaises(psycopg.OperationalError):
            busy.execute("SELECT 1")

    def test_a_row_that_is_cut_short_gets_no_error_as_its_tail(self) -> None:
        with closing(Raw(self.connect(1))) as raw:
            raw.send(query("SELECT repeat('x', 100000000)"))
            raw.file.read(1000)
            end = "SELECT count(pg_terminate_backend(pid, 60000)) FROM pg_stat_activity"
            directly(1, f"{end} WHERE usename = '{ROLE}'")
            rest = raw.file.read()
            self.assertLess(len(rest), 99_000_000)
            self.assertEqual(rest.strip(b"x"), b"")

    def test_a_malformed_message_ends_only_its_own_session(self) -> None:
        for message in [
            b"Q" + struct.pack("!I", 2**31 - 1),
            b"Q\0\0\0\1",
            b"B\0\0\0\7\0\0\7",
            b"P\0\0\0\4",
            b"?\0\0\0\4",
        ]:
            with self.subTest(message), closing(Raw(self.connect())) as raw:
                raw.socket.sendall(message)
                self.assertIn(b"08P01", dict(raw.replies())["E"])
        self.assertEqual(value(self.connect(), "SELECT 1"), 1)


class Limits(Case):
    """The gateway takes 8 clients, has pools of 2, and waits 1 s for a client."""

    def test_clients_share_the_pool_and_one_too_many_is_refused(self) -> None:
        clients, start = [self.connect(1) for _ in range(8)], threading.Barrier(8)
        with self.refused(None, "too many clients"):
            self.connect()

        def work(number: int) -> set[int]:
            clients[number].execute(f"SET app.number = {number}".encode())
            start.wait()
            sql = "SELECT pg_backend_pid() WHERE current_setting('app.number') = %s"
            return {value(clients[number], sql, str(number)) for _ in range(20)}

        with ThreadPoolExecutor(8) as pool:
            self.assertLessEqual(len(set().union(*pool.map(work, range(8)))), 2)

    def test_a_client_that_stops_reading_or_sending_holds_no_move_back(self) -> None:
        idle = self.connect(9, autocommit=False)
        idle.execute("SELECT 1")
        with closing(Raw(self.connect(9))) as raw:
            raw.send(query("SELECT generate_series(1, 1e9::int), repeat('x', 1000)"))
            raw.file.read(1)
            move(9)
        with self.assertRaises(psycopg.Error):
            idle.execute("SELECT 1")
        self.assertTrue(idle.closed)


if __name__ == "__main__":
    unittest.main()
